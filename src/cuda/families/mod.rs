//! The kernel families: which configurations suit a problem, and the program that each one makes.

use serde::{Deserialize, Serialize};

use super::program::{Gpu, Program};
use crate::backend::Sizes;
use crate::problem::Problem;
use crate::{Error, Result};

/// A family and its tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "snake_case")]
pub enum Config {
    /// Runs every problem on every GPU.
    Portable,
}

/// The configurations worth timing, best guess first. Never empty.
pub fn candidates(_problem: &Problem, _sizes: Sizes, _gpu: &Gpu) -> Vec<Config> {
    vec![Config::Portable]
}

/// The launches that run a problem, or why the configuration cannot.
pub fn program(_problem: &Problem, _config: &Config, _sizes: Sizes, _gpu: &Gpu) -> Result<Program> {
    crate::error::require(true, "")?;
    Err(Error::Inapplicable("no family is written yet"))
}
