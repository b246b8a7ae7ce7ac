//! Compiling a backward pass early, and the configurations that a file may hold.

use std::thread;

use naiad::backend::{Backend, Sizes};
use naiad::cuda::CudaBackend;
use naiad::problem::{ConvPass, ConvProblem, Problem};
use serde_json::json;

use crate::problems::{conv, linear};
use crate::stand_in::{AMPERE, Stream, control, in_new_process, is_child, thread_state};
use crate::{bfloat16, last};

#[test]
fn upcoming_problems_find_their_kernels_loaded() {
    let has_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
    let mut stream = Stream::on_new_device();
    // Whether the backward pass had kernels to load.
    let mut step = |forward: ConvProblem, is_captured, tune| {
        let passes = [ConvPass::InputGrad, ConvPass::WeightGrad];
        let backward = passes.map(|pass| Problem::Conv(ConvProblem { pass, ..forward }));
        stream.upcoming = backward.into();
        stream.is_capturing.set(is_captured);
        stream.call(&Problem::Conv(forward), tune).unwrap();
        assert_eq!(
            (last()["problem"].take(), thread_state()),
            (json!(Problem::Conv(forward)), (-1, 0))
        );
        stream.upcoming.clear();
        let before = stream.counts().loaded;
        backward.iter().for_each(|problem| stream.call(problem, false).unwrap());
        stream.counts().loaded > before
    };
    // The fourth size is the first that is not compiled in.
    for size in 20..24 {
        assert_eq!(step(conv(2, 8, size, size), false, false), !has_cores);
    }
    let mut deterministic = conv(2, 16, 9, 9);
    deterministic.numerics.deterministic = true;
    assert_eq!(step(deterministic, false, true), !has_cores);
    assert_eq!(step(conv(2, 24, 9, 9), true, true), !has_cores, "during a capture");
    assert!(step(conv(2, 32, 9, 9), false, true), "nothing is compiled beside a measurement");
}

#[test]
fn a_stored_choice_need_not_be_a_candidate_but_must_suit_the_problem() {
    let [hopper, ampere] = [0, AMPERE].map(|at| CudaBackend::new(Stream::on(at).ordinal).unwrap());
    let admits =
        |gpu: &CudaBackend, problem, config| gpu.check(problem, config, Sizes::Fixed).unwrap();
    let exact = linear(4096, 4096, 1024);
    let (large, small) = (bfloat16(exact), bfloat16(linear(128, 256, 1024)));
    let [offered, others] = [large, small].map(|problem| hopper.candidates(&problem, Sizes::Fixed));
    let mut unoffered = others.iter().filter(|config| !offered.contains(config));
    assert!(unoffered.any(|config| admits(&hopper, &large, config).is_ok()));

    assert_eq!(json!(offered[0])["family"], "hopper_matmul");
    assert!(admits(&ampere, &large, &offered[0]).is_err());
    assert!(admits(&hopper, &exact, &offered[0]).is_err());
}

#[test]
fn a_dry_run_lists_just_what_its_calls_would_compile() {
    if !is_child() {
        let folder = tempfile::tempdir().unwrap();
        return in_new_process(&[("NAIAD_CACHE_DIR", &folder.path().join("cache"))]);
    }
    let (stream, tuned) = (Stream::on(0), bfloat16(linear(512, 512, 512)));
    stream.call(&tuned, true).unwrap();
    // A thread holds its latest plan, and only a later call unloads kernels.
    for _ in 0..2 {
        control(json!({"command": "cache_clear", "keep_choices": true}));
        stream.call(&linear(1, 8, 8), false).unwrap();
    }

    let mut deterministic = conv(2, 16, 9, 9);
    deterministic.numerics.deterministic = true;
    // The later sizes are not compiled in, and share the guess of the first of them.
    let convs = (20..26).map(|size| conv(2, 8, size, size)).chain([deterministic]);
    let problems = Vec::from_iter(convs.map(Problem::Conv).chain([tuned]));
    let call_all = || problems.iter().for_each(|problem| stream.call(problem, false).unwrap());
    let dry_run = || {
        control(json!({"command": "dry_run", "on": true, "uncompiled": true}));
        call_all();
        control(json!({"command": "dry_run", "on": false})).as_str().unwrap().to_owned()
    };
    let compiles = || control(json!({"command": "info"}))["compiles"].take();

    let (launches, before, lines) = (stream.counts().launches, compiles(), dry_run());
    assert_eq!(lines.lines().count(), problems.len());
    assert_eq!((stream.counts().launches, compiles()), (launches, before));
    let hardware = control(json!({"command": "hardware", "ordinal": 0}));
    for line in lines.lines() {
        control(json!({"command": "compile", "hardware": hardware, "line": line}));
    }
    assert_eq!(dry_run(), "");
    let before = compiles();
    call_all();
    assert_eq!((compiles(), last()["origin"].as_str()), (before, Some("stored")));
}
