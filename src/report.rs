//! Lines on stderr, as `NAIAD_LOG` asks for. The `log` crate's one logger belongs to the program,
//! and Python has none to give, so this does not go through it.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::LazyLock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    Warning,
    /// Why a process is slow to start. The default.
    Notice,
    /// Each compile and each tuning decision.
    Info,
    /// Each candidate and each plan.
    Debug,
}

static LEVEL: LazyLock<Level> = LazyLock::new(|| {
    match std::env::var("NAIAD_LOG").unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "off" => Level::Off,
        "warn" | "warning" => Level::Warning,
        "" => Level::Notice,
        "info" => Level::Info,
        "debug" => Level::Debug,
        other => {
            let text = format_args!("NAIAD_LOG is {other:?}, not off, warn, info or debug");
            write(Level::Warning, text);
            Level::Notice
        }
    }
});

pub fn is_enabled(level: Level) -> bool {
    level <= *LEVEL
}

pub fn write(level: Level, text: Arguments<'_>) {
    let label = if level == Level::Warning { "warning: " } else { "" };
    let line = format!("naiad: {label}{text}\n");
    if cfg!(test) {
        // The test harness captures only this.
        return eprint!("{line}");
    }
    // One write keeps the lines of several processes apart. A closed stderr must fail no call.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// `report!(Info, "compiled {name}")`. The text is made only if it will be shown.
macro_rules! report {
    ($level:ident, $($text:tt)*) => {
        if $crate::report::is_enabled($crate::report::Level::$level) {
            $crate::report::write($crate::report::Level::$level, format_args!($($text)*));
        }
    };
}
pub(crate) use report;
