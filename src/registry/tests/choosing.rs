//! Which plan a call gets, and what that costs.

use std::thread;

use tempfile::tempdir;

use super::problems::{conv, image, linear, weight_grad};
use super::stand_in::{FASTEST, Process};
use crate::backend::Sizes;
use crate::problem::Problem;
use crate::registry::plans::{AnyRegistry, FIXED_SIZES, FORCED, Forced, MAX_PLANS};
use crate::store::Shelf;

#[test]
fn an_untuned_shape_builds_its_first_candidate_once() {
    let process = Process::new(None);
    assert_eq!([process.run(image(4, 8)), process.run(image(4, 8))], [0, 0]);
    assert_eq!((process.device().builds, process.registry.trials()), (1, 0));
}

#[test]
fn tuning_replaces_a_guess_and_happens_once() {
    let process = Process::new(None);
    process.run(image(4, 8));
    assert_eq!(process.tune(image(4, 8)), FASTEST);
    let builds = process.device().builds;
    assert_eq!([process.tune(image(4, 8)), process.run(image(4, 8))], [FASTEST; 2]);
    assert_eq!((process.device().builds, process.registry.trials()), (builds, 4));
}

#[test]
fn slow_candidates_drop_out_and_close_ones_are_timed_again() {
    let process = Process::new(None);
    process.device().candidates[FASTEST].disturbance = 20;
    assert_eq!(process.tune(image(4, 8)), FASTEST);
    let timings: Vec<_> = process.device().candidates.iter().map(|it| it.timings).collect();
    assert_eq!(timings, [1, 3, 3, 1]);
}

#[test]
fn a_candidate_is_dropped_for_memory_spills_or_a_failed_build() {
    for fault in 0..3 {
        let process = Process::new(None);
        match (fault, &mut process.device().candidates[FASTEST]) {
            (0, fastest) => fastest.workspace_bytes = Process::MEMORY_BYTES + 1,
            (1, fastest) => fastest.spills = true,
            (_, fastest) => fastest.is_broken = true,
        }
        assert_eq!((process.tune(image(4, 8)), process.registry.trials()), (1, 3));
    }
}

#[test]
fn the_first_candidate_is_timed_even_if_it_spills() {
    let process = Process::new(None);
    process.device().candidates.iter_mut().for_each(|candidate| candidate.spills = true);
    assert_eq!(process.tune(image(4, 8)), 0);
}

#[test]
fn a_guess_passes_over_ruined_kernels_unless_all_are() {
    for (ruined, expected) in [(0, 0), (1, 1), (3, 3), (4, 0)] {
        let process = Process::new(None);
        for (index, candidate) in process.device().candidates.iter_mut().enumerate() {
            (candidate.spills, candidate.is_ruined) = (true, index < ruined);
        }
        // The later sizes share a guess.
        for size in 8..10 + FIXED_SIZES {
            assert_eq!(process.run(image(4, size)), expected);
        }
    }
}

#[test]
fn a_guess_passes_over_a_kernel_that_does_not_compile() {
    let process = Process::new(None);
    process.device().candidates[0].is_broken = true;
    assert_eq!(process.run(image(4, 8)), 1);
}

#[test]
fn if_no_candidate_runs_the_call_fails_and_the_next_works() {
    let process = Process::new(None);
    process.device().candidates.iter_mut().for_each(|candidate| candidate.is_broken = true);
    for tune in [false, true] {
        let error = process.call(image(4, 8), tune).unwrap_err();
        assert_eq!(error.to_string(), "candidate 0 is broken");
    }
    process.device().candidates[1].is_broken = false;
    assert_eq!(process.tune(image(4, 8)), 1);
}

#[test]
fn a_choice_made_during_capture_is_not_stored() {
    let cache = tempdir().unwrap();
    let process = Process::new(Some(cache.path()));
    process.device().is_capturing = true;
    assert_eq!([process.tune(image(4, 8)), process.tune(image(4, 8))], [0, 0]);
    assert_eq!((process.device().builds, process.store.list(Shelf::Choices).len()), (1, 0));
    process.device().is_capturing = false;
    assert_eq!(process.tune(image(4, 8)), FASTEST);
}

#[test]
fn a_second_process_times_nothing_in_the_same_bucket() {
    let cache = tempdir().unwrap();
    let first = Process::new(Some(cache.path()));
    for problem in [image(20, 8), linear(100, 48, 24), weight_grad(100, 48, 24)] {
        first.tune(problem);
    }
    let second = Process::new(Some(cache.path()));
    for problem in [image(17, 8), linear(128, 48, 24), weight_grad(65, 48, 24)] {
        assert_eq!(second.tune(problem), FASTEST);
    }
    assert_eq!((second.registry.trials(), second.store.hits()), (0, 3));
    for problem in [image(33, 8), image(20, 9), linear(100, 48, 25), weight_grad(129, 48, 24)] {
        assert_eq!(second.run(problem), 0);
    }
}

#[test]
fn a_bucket_keeps_a_second_choice_where_its_first_does_not_apply() {
    let cache = tempdir().unwrap();
    for expected_trials in [7, 0] {
        let process = Process::new(Some(cache.path()));
        process.device().candidates[FASTEST].refuses = Some(7);
        assert_eq!([8, 7].map(|batch| process.tune(image(batch, 8))), [FASTEST, 1]);
        assert_eq!(process.registry.trials(), expected_trials);
    }
}

#[test]
fn a_stored_choice_that_is_no_longer_offered_is_passed_over() {
    let cache = tempdir().unwrap();
    Process::new(Some(cache.path())).tune(image(4, 8));
    let later = Process::new(Some(cache.path()));
    later.device().candidates.truncate(FASTEST);
    assert_eq!([later.run(image(4, 8)), later.tune(image(4, 8))], [0, 1]);
}

#[test]
fn a_layer_that_keeps_seeing_new_sizes_stops_fixing_them() {
    let families: [fn(usize) -> Problem; 2] = [|n| image(4, n), |n| weight_grad(n, 48, 24)];
    for family in families {
        let process = Process::new(None);
        let sizes = |size| process.call(family(size), false).unwrap().1;
        let fixed: Vec<_> = (10..210).filter(|&size| sizes(size) == Sizes::Fixed).collect();
        assert_eq!(fixed, Vec::from_iter(10..10 + FIXED_SIZES));
    }
}

#[test]
fn new_batches_and_other_layers_keep_fixed_sizes() {
    let process = Process::new(None);
    for n in 1..40 {
        let other_layer = Problem::Conv(conv(4, 8 + n, n, n));
        for problem in [image(n, 8), linear(n, 48, 24), linear(5, 48, 24 + n), other_layer] {
            assert_eq!(process.call(problem, false).unwrap().1, Sizes::Fixed, "{problem:?}");
        }
    }
}

#[test]
fn varying_sizes_are_tuned_in_buckets_whatever_their_order() {
    let cache = tempdir().unwrap();
    let first = Process::new(Some(cache.path()));
    (33..=128).for_each(|size| _ = first.tune(image(4, size)));
    assert_eq!(first.store.list(Shelf::Choices).len(), 8 + 2);
    let second = Process::new(Some(cache.path()));
    (33..=128).rev().for_each(|size| _ = second.tune(image(4, size)));
    assert_eq!(second.registry.trials(), 0);
}

#[test]
fn the_first_batch_of_a_bucket_guesses_for_the_others() {
    let process = Process::new(None);
    (33..=128).for_each(|batch| _ = process.run(image(batch, 8)));
    (33..=128).for_each(|rows| _ = process.run(linear(rows, 48, 24)));
    assert_eq!(process.device().searches, 4);
    (33..=36).for_each(|outputs| _ = process.run(weight_grad(100, outputs, 24)));
    assert_eq!(process.device().searches, 8);
}

#[test]
fn the_problems_of_a_bucket_share_one_search() {
    let process = Process::new(None);
    (65..=128).for_each(|size| _ = process.run(image(4, size)));
    assert_eq!(process.device().searches, FIXED_SIZES + 1);
    process.tune(linear(128, 48, 24));
    let searches = process.device().searches;
    (65..128).for_each(|rows| assert_eq!(process.run(linear(rows, 48, 24)), FASTEST));
    assert_eq!(process.device().searches, searches + 1);
}

#[test]
fn a_deterministic_plan_ignores_tuning_and_history() {
    let process = Process::new(None);
    for size in 10..30 {
        let mut problem = conv(4, 8, size, size);
        process.tune(Problem::Conv(problem));
        problem.numerics.deterministic = true;
        assert_eq!(process.call(Problem::Conv(problem), true).unwrap(), (0, Sizes::Varying));
    }
}

#[test]
fn threads_that_start_together_tune_once() {
    let process = Process::new(None);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(process.tune(image(4, 8)), FASTEST));
        }
    });
    assert_eq!((process.registry.trials(), process.registry.plans()), (4, 1));
}

#[test]
fn a_forced_candidate_holds_for_one_thread_and_leaves_no_trace() {
    let process = Process::new(None);
    FORCED.set(Some(Forced { candidate: 3, sizes: Sizes::Varying }));
    assert_eq!(process.call(image(4, 8), true).unwrap(), (3, Sizes::Varying));
    thread::scope(|scope| _ = scope.spawn(|| assert_eq!(process.run(image(4, 8)), 0)));
    FORCED.set(Some(Forced { candidate: 4, sizes: Sizes::Fixed }));
    assert!(process.call(image(4, 8), false).unwrap_err().to_string().contains("only 4"));
    FORCED.set(None);
    assert_eq!((process.run(image(4, 8)), process.registry.trials()), (0, 0));
}

#[test]
fn plans_stay_bounded_and_one_in_use_is_kept() {
    let process = Process::new(None);
    for columns in 1..=10_000 {
        process.run(linear(4, columns, 8));
        process.run(image(4, 8));
        assert!(process.registry.plans() <= MAX_PLANS);
    }
    assert_eq!(process.device().builds, 10_001);
}
