//! Every candidate of every kernel family, against float64, with no GPU.
//!
//! `g++` compiles each kernel's own source against a stand-in GPU (`stand_in/`), which checks every
//! access and reports deadlocks. Compiled kernels are kept under `target/tmp`.
//!
//! ```sh
//! cargo test --no-default-features --test kernels stand_in
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `CASE="forward bf16 batch=2 in=40 out=72 size=9x11 filter=3 pad=1"` | Runs this in place of the list. [`case`] has the words. |
//! | `ONLY="weight_grad tf32 portable"` | Keeps the trials whose label has all these words. `#0` is the first candidate, and `!word` excludes. |
//! | `DRAWS=200 SEED=7` | Runs that many random cases in place of the list. |
//! | `VERBOSE=1` | Prints each trial's label, error and time. |
//!
//! `kernels/` is read from disk, so after an edit there the test's binary can be run again as it is.

mod case;
mod cases;
mod fixture;
mod reference;
mod stand_in;
mod tensor;
mod trials;

/// A passed check's short summary, or what went wrong.
type Outcome<T = String> = Result<T, String>;
