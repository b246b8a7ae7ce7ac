//! What can go wrong in a call.

/// The result of a call into Naiad.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. No error leaves state behind: the next call works.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument that the operator cannot take.
    #[error("{argument}: expected {expected}, got {actual}")]
    Argument {
        /// The argument's name in the operator's schema.
        argument: &'static str,
        /// What would have been accepted.
        expected: String,
        /// What came.
        actual: String,
    },
    /// A configuration that cannot run the problem that it was paired with.
    #[error("configuration does not apply: {0}")]
    Inapplicable(&'static str),
    /// The driver, the compiler or the GPU is missing or too old, or the driver refused a call.
    #[error("{0}")]
    Cuda(String),
    /// A kernel that did not compile, or did so badly.
    #[error("{0}")]
    Compile(String),
    /// The cache folder cannot be changed. Operators carry on without it.
    #[error("{0}")]
    Cache(String),
    /// A request to the registry, or a file that it was given, which makes no sense.
    #[error("{0}")]
    Request(String),
    /// The host could not supply workspace.
    #[error("out of memory for {bytes} bytes of workspace")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },
    /// An error that came through libtorch, as all those of a called operator do.
    #[error("{0}")]
    Torch(String),
    /// A panic, caught before it reached the caller.
    #[error("internal error, which is a bug in Naiad: {0}")]
    Internal(String),
}

/// Refuses a configuration, for the given reason, unless `condition` holds.
pub(crate) fn require(condition: bool, reason: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Inapplicable(reason)) }
}
