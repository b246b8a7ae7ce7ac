//! Shows that the stand-in notices each kind of mistake, with a small kernel that makes it.

use naiad::backend::Sizes;
use naiad::cuda::program::{Grid, LaunchBuilder, Program};
use naiad::problem::Operand;

use crate::Outcome;
use crate::case::Case;
use crate::fixture::Fixture;

/// Each mistake of `include/faulty.cu`, with a part of the report that it must cause.
const MISTAKES: [(&str, &str); 11] = [
    ("READS_PAST_THE_END", "reads 4 bytes at offset 1024 of Input"),
    ("WRITES_AN_ARGUMENT", "writes to Input"),
    ("IS_MISALIGNED", "misaligned access"),
    ("OVERRUNS_SHARED_MEMORY", "of shared memory, which has"),
    ("IGNORES_THE_PRIOR_GRID", "before await_prior_grid"),
    ("SKIPS_THE_COPY_BARRIER", "has ended, but its barrier is still used"),
    ("EXPECTS_TOO_MANY_BYTES", "deadlock"),
    ("SKIPS_THE_BLOCK_BARRIER", "NaN"),
    ("SKIPS_THE_FENCE", "no fence_async_reads"),
    ("SKIPS_AN_ELEMENT", "1 of 256 elements are wrong, 1 NaN"),
    ("ROUNDS_TO_TF32", "limit 1e-5"),
];

pub fn check() -> Outcome<()> {
    let case = Case::expand("linear f32 rows=256").remove(0);
    let fixture = Fixture::new(&case);
    let run = |made: &str| {
        let mut launch = LaunchBuilder::new("faulty", "faulty.cu", Sizes::Fixed, 0);
        for (mistake, _) in MISTAKES {
            launch.constant(mistake, mistake == made);
        }
        launch
            .pointer("input", "float", Operand::Input)
            .pointer("weight", "const float", Operand::Weight)
            .pointer("result", "float", Operand::Output);
        let launches = vec![launch.finish(Grid::new(1, 256, 3072))];
        fixture.judge(&super::run(&Program { launches, workspace_bytes: 0 }, &case.gpu, &fixture)?)
    };
    run("none")?;
    MISTAKES.into_iter().try_for_each(|(mistake, expected)| match run(mistake) {
        Err(report) if report.contains(expected) => Ok(()),
        other => Err(format!("{mistake}: expected `{expected}`, got {other:?}")),
    })
}
