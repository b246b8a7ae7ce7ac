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

#[test]
fn libtorch_cuda_is_loaded_if_it_is_installed() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mapping = maps.lines().find(|line| line.ends_with("/libtorch_cpu.so")).unwrap();
    let libtorch_cpu = Path::new(&mapping[mapping.find('/').unwrap()..]);
    let is_installed = libtorch_cpu.with_file_name("libtorch_cuda.so").exists();
    assert_eq!(maps.contains("/libtorch_cuda.so"), is_installed);
}
