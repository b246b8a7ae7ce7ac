//! Green contexts: where work is queued, and how many multiprocessors it is planned for.

use serde_json::json;

use crate::problems::{image, linear, weight_grad};
use crate::stand_in::{Stream, control, in_new_process, is_child, thread_state};
use crate::{ALLOCATIONS, bfloat16, last};

fn planned_multiprocessors() -> usize {
    let device = last()["device"].as_str().unwrap().to_owned();
    device.rsplit(' ').nth(1).unwrap().parse().unwrap()
}

/// As PyTorch's `GreenContext.set_context` leaves a thread.
fn null_stream_of_green_context(multiprocessors: i32) -> Stream {
    let mut stream = Stream::on_new_device();
    stream.is_null = true;
    stream.make_green_context(multiprocessors);
    stream.make_green_context_current();
    stream
}

#[test]
fn the_null_stream_is_that_of_the_current_context() {
    let (stream, problem) = (null_stream_of_green_context(16), bfloat16(linear(4096, 4096, 1024)));
    for tune in [false, true] {
        stream.call(&problem, tune).unwrap();
        assert_eq!(stream.green_launches(), stream.counts().launches);
        assert_eq!((planned_multiprocessors(), stream.green_grid()), (16, 16));
        assert_eq!(thread_state(), (stream.ordinal.into(), 0));
    }

    let (before, allocations) = (stream.counts(), ALLOCATIONS.get());
    stream.call(&problem, true).unwrap();
    assert_eq!((ALLOCATIONS.get(), stream.counts().waits), (allocations, before.waits));

    let in_green = stream.green_launches();
    stream.make_current();
    stream.call(&problem, false).unwrap();
    assert_eq!((planned_multiprocessors(), stream.green_launches()), (132, in_green));
}

#[test]
fn any_other_stream_is_of_the_context_that_it_was_made_in() {
    let mut stream = null_stream_of_green_context(24);
    stream.is_null = false;
    stream.call(&image(2, 9), true).unwrap();
    assert_eq!((planned_multiprocessors(), stream.green_launches()), (132, 0));

    stream.make_current();
    stream.is_green = true;
    for size in [10, 11] {
        let before = stream.counts().launches - stream.green_launches();
        stream.call(&image(2, size), true).unwrap();
        assert_eq!(stream.counts().launches - stream.green_launches(), before);
        assert_eq!((planned_multiprocessors(), last()["origin"].as_str()), (24, Some("tuned")));
        stream.hide_green_streams();
    }
}

#[test]
fn a_new_context_with_an_old_handle_gets_its_own_plans() {
    let (stream, problem) = (null_stream_of_green_context(16), bfloat16(linear(4096, 4096, 1024)));
    stream.call(&problem, false).unwrap();
    stream.make_green_context(64);
    stream.call(&problem, false).unwrap();
    assert_eq!((planned_multiprocessors(), stream.green_grid()), (64, 64));
}

#[test]
fn a_carve_out_is_left_free_in_pairs() {
    let (mut stream, problem) =
        (null_stream_of_green_context(64), bfloat16(linear(4096, 4096, 1024)));
    for (carve_out, left) in [(32, 32), (47, 16), (1000, 2), (0, 64)] {
        stream.carve_out = carve_out;
        stream.call(&problem, false).unwrap();
        assert_eq!((planned_multiprocessors(), stream.green_grid()), (left, left));
    }
}

#[test]
fn another_gpus_context_is_not_the_calls() {
    let mut stream = Stream::on_new_device();
    stream.is_null = true;
    let other = null_stream_of_green_context(16);
    stream.call(&image(2, 9), true).unwrap();
    assert_eq!((planned_multiprocessors(), other.counts().launches), (132, 0));
    assert_eq!(thread_state(), (other.ordinal.into(), 0));
}

#[test]
fn a_deterministic_plan_is_the_whole_gpus_in_any_context() {
    let stream = null_stream_of_green_context(8);
    let mut problem = weight_grad(4096, 128, 128);
    if let naiad::problem::Problem::Matmul(matmul) = &mut problem {
        matmul.numerics.deterministic = true;
    }
    stream.call(&problem, false).unwrap();
    assert_eq!(planned_multiprocessors(), 132);
    assert_eq!(stream.green_launches(), stream.counts().launches);
}

#[test]
fn a_green_contexts_choices_can_be_shipped() {
    if !is_child() {
        let cache = tempfile::tempdir().unwrap();
        return in_new_process(&[("NAIAD_CACHE_DIR", &cache.path().join("cache"))]);
    }
    let stream = null_stream_of_green_context(16);
    stream.call(&image(2, 9), true).unwrap();
    let text = control(json!({"command": "cache_export"}))["text"].take();
    control(json!({"command": "cache_clear"}));
    assert_eq!(control(json!({"command": "cache_import", "text": text}))["imported"], 1);
    stream.call(&image(2, 9), false).unwrap();
    assert_eq!(last()["origin"], "stored");
    stream.make_current();
    stream.call(&image(2, 9), false).unwrap();
    assert_eq!(last()["origin"], "heuristic");
}
