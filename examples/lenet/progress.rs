//! Progress bars. They are drawn on stderr if it is a terminal, and vanish when dropped.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

pub fn batches(epoch: u32, count: usize) -> ProgressBar {
    bar(Some(count as u64), "{prefix} [{bar:40}] {pos}/{len} batches, {eta} left")
        .with_prefix(format!("Epoch {epoch}"))
}

pub fn bytes(count: Option<u64>) -> ProgressBar {
    bar(count, "[{bar:40}] {bytes}/{total_bytes}, {eta} left")
}

fn bar(length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::with_draw_target(length, ProgressDrawTarget::stderr())
        .with_style(style.progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear)
}
