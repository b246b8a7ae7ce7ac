//! Cargo passes no link arguments to a crate that depends on Naiad, so none may be needed.

use std::fs;
use std::path::Path;

#[test]
fn init_may_be_called_from_many_threads() {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| naiad::init().unwrap());
        }
    });
}

fn loaded_libraries() -> String {
    fs::read_to_string("/proc/self/maps").unwrap()
}

fn libtorch_has_cuda() -> bool {
    let maps = loaded_libraries();
    let mapping = maps.lines().find(|line| line.ends_with("/libtorch_cpu.so")).unwrap();
    let libtorch_cpu = Path::new(&mapping[mapping.find('/').unwrap()..]);
    libtorch_cpu.with_file_name("libtorch_cuda.so").exists()
}

#[test]
fn libtorch_cuda_is_loaded_if_it_is_installed() {
    assert_eq!(loaded_libraries().contains("/libtorch_cuda.so"), libtorch_has_cuda());
}

#[test]
fn nvrtc_is_found_wherever_libtorch_has_cuda() {
    let report = naiad::registry::control(r#"{"command": "doctor"}"#).unwrap();
    let nvrtc = &serde_json::from_str::<serde_json::Value>(&report).unwrap()["nvrtc"];
    assert!(nvrtc["version"].is_string() || !libtorch_has_cuda(), "{nvrtc}");
}
