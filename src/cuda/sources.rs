//! The text of `kernels/`, embedded in the library.

macro_rules! embed {
    ($($path:literal,)*) => {
        [$(($path, include_str!(concat!("../../kernels/", $path)))),*]
    };
}

/// Each file's text, by the path that `#include` names it with.
pub const FILES: &[(&str, &str)] = &embed!["common/types.cuh",];
