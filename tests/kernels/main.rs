//! Checks of the GPU kernels' candidates, most of which need no GPU.
//!
//! ```sh
//! cargo test --no-default-features --test kernels [-- CHECK [--include-ignored]]
//! ```
//!
//! | Check | What it does |
//! |---|---|
//! | `stand_in` | `g++` compiles the kernels against a stand-in GPU, which checks every access and reports deadlocks. Results are compared with float64. |
//! | `faults` | The stand-in reports each mistake of a kernel that makes them on purpose. |
//! | `edits` | A configuration with one field changed is refused, or is right on the stand-in. |
//! | `varying_sizes` | A layer needs few kernels for many image sizes. |
//! | `row_counts` | Counts the kernels that one product takes over many row counts. |
//! | `weight_gradients` | The guess for a linear layer's weight gradient fills the GPU. |
//! | `slow_guesses` | No guess is of a kind that is known to be slow. |
//! | `copies` | No 16-bit product of a backward pass makes a transposed copy. |
//! | `workspace` | No candidate of a large convolution takes more workspace than is promised. |
//! | `expectations` | Each kernel lists the constants and parameters that the host gives it. |
//! | `machine_code` | NVRTC compiles each family for sm_80, sm_89, sm_90a and sm_120. Spills of more than 8 registers, serialised `wgmma` and a missing matrix instruction fail. |
//! | `gpu` | Every candidate of the stand-in's cases, on the GPU. Ignored where there is none. |
//! | `sanitizers` | Each kernel under `compute-sanitizer`'s memcheck, racecheck and synccheck. Ignored by default. |
//! | `timings` | Prints every candidate's time on the GPU. Ignored by default. |
//! | `candidates` | Prints the candidates, and runs none. Ignored by default. |
//!
//! `stand_in`, `edits` and `machine_code` take a sample, unless one of the first four variables is set.
//!
//! | Variable | Effect |
//! |---|---|
//! | `EVERY=1` | Runs every candidate of every listed case. |
//! | `CASE="forward bf16 batch=2 in=40 out=72 size=9x11 filter=3 pad=1"` | Runs this in place of the list; `;` separates several. [`case`] has the words. |
//! | `DRAWS=200 SEED=7` | Runs that many random cases in place of the list. |
//! | `ONLY="weight_grad tf32 portable"` | Keeps the trials whose label has all these words. `#0` is the first candidate, and `!word` excludes. |
//! | `VERBOSE=1` | Prints a line for each trial. |
//! | `DUMP=folder` | `machine_code` leaves each kernel's source, cubin and SASS there. |
//!
//! The stand-in keeps its binaries under `target/tmp`. It reads `kernels/` from disk, so after an
//! edit there the test's binary can be run again as it is.

mod case;
mod cases;
mod choices;
mod expectations;
mod fixture;
mod gpu;
mod machine_code;
mod reference;
mod stand_in;
mod steps;
mod tensor;
mod toolkit;
mod trials;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use naiad::cuda::driver::device_count;

/// A passed check's short summary, or what went wrong.
type Outcome<T = String> = Result<T, String>;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    let _cache = unsafe { toolkit::prepare_environment() };
    let has_gpu = device_count().is_ok_and(|count| count > 0);
    if !has_gpu {
        eprintln!("There is no GPU, so the checks that need one are skipped.");
    }
    let check = |name: &str, body: fn() -> Outcome<()>, by_default: bool| {
        Trial::test(name, move || Ok(body()?)).with_ignored_flag(!by_default)
    };
    let checks = vec![
        check("stand_in", stand_in::check, true),
        check("faults", stand_in::faults::check, true),
        check("edits", choices::check_edits, true),
        check("varying_sizes", choices::check_varying_sizes, true),
        check("row_counts", choices::check_row_counts, true),
        check("weight_gradients", choices::check_weight_gradients, true),
        check("slow_guesses", choices::check_slow_guesses, true),
        check("copies", choices::check_copies, true),
        check("workspace", choices::check_workspace, true),
        check("expectations", expectations::check, true),
        check("machine_code", machine_code::check, true),
        check("gpu", gpu::check, has_gpu),
        check("sanitizers", gpu::sanitize, false),
        check("timings", gpu::time, false),
        check("candidates", trials::list, false),
    ];
    // Each check uses every core.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, checks).exit_code()
}
