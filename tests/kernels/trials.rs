//! Chooses the pairs of case and candidate to check, and checks them on every core.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use naiad::cuda::families::{self, Config};
use naiad::cuda::program::Program;

use crate::case::Case;
use crate::fixture::Fixture;
use crate::{Outcome, cases};

const DEFAULT_DRAWS: usize = 12;
const FAILURES_IN_FULL: usize = 6;

pub struct Trial {
    pub case: Arc<Case>,
    pub config: Config,
    pub label: String,
    fixture: Arc<OnceLock<Fixture>>,
}

impl Trial {
    pub fn program(&self) -> Outcome<Program> {
        let Case { problem, sizes, gpu, .. } = &*self.case;
        families::program(problem, &self.config, *sizes, gpu).map_err(|error| error.to_string())
    }

    pub fn fixture(&self) -> &Fixture {
        self.fixture.get_or_init(|| Fixture::new(&self.case.problem))
    }
}

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The cases that the environment asks for.
pub fn chosen_cases() -> Vec<Case> {
    let number = |name| setting(name).map(|text| text.parse::<usize>().expect(name));
    let seed = number("SEED").unwrap_or(0) as u64;
    let patterns = match (setting("CASE"), number("DRAWS")) {
        (Some(patterns), _) => patterns.split(';').map(str::to_owned).collect(),
        (None, Some(draws)) => cases::drawn(seed, draws),
        (None, None) => [cases::listed(), cases::drawn(seed, DEFAULT_DRAWS)].concat(),
    };
    patterns.iter().flat_map(|pattern| Case::expand(pattern)).collect()
}

/// Every candidate of every case, less those that `ONLY` leaves out.
pub fn of(cases: Vec<Case>) -> Vec<Trial> {
    let mut trials = Vec::new();
    for case in cases.into_iter().map(Arc::new) {
        let fixture = Arc::default();
        let candidates = families::candidates(&case.problem, case.sizes, &case.gpu);
        assert!(!candidates.is_empty(), "no candidate for `{}`", case.text);
        for (rank, config) in candidates.into_iter().enumerate() {
            let fields = serde_json::to_string(&config).unwrap().replace('"', "");
            let label = format!("{} #{rank} {fields}", case.text);
            trials.push(Trial { case: case.clone(), config, label, fixture: Arc::clone(&fixture) });
        }
    }
    let only = setting("ONLY").unwrap_or_default();
    trials.retain(|trial| only.split_whitespace().all(|word| has_word(&trial.label, word)));
    trials
}

fn has_word(label: &str, word: &str) -> bool {
    match word.strip_prefix('!') {
        Some(excluded) => !has_word(label, excluded),
        None => label.split([' ', ',', '{', '}']).any(|own| {
            own == word || own.strip_prefix("family:").is_some_and(|name| name.starts_with(word))
        }),
    }
}

/// Prints past the test harness, which would hold the text back.
pub fn say(text: &str) {
    std::io::stderr().write_all(format!("{text}\n").as_bytes()).unwrap();
}

/// Checks every trial, reports failures as they come, and panics at the end if there were any.
pub fn check_all(trials: &[Trial], check: impl Fn(&Trial) -> Outcome + Sync) {
    assert!(!trials.is_empty(), "ONLY leaves no trial");
    let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        while let Some(trial) = trials.get(next.fetch_add(1, Ordering::Relaxed)) {
            let start = Instant::now();
            match check(trial) {
                Ok(summary) if setting("VERBOSE").is_some() => {
                    say(&format!("ok {}: {summary} ({:.1?})", trial.label, start.elapsed()));
                }
                Ok(_) => {}
                Err(report) => {
                    let in_full = failures.fetch_add(1, Ordering::Relaxed) < FAILURES_IN_FULL;
                    let lines: Vec<_> = report.lines().take(if in_full { 40 } else { 1 }).collect();
                    say(&format!("FAILED {}\n    {}", trial.label, lines.join("\n    ")));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner();
    assert!(failures == 0, "{failures} of {} trials failed", trials.len());
    say(&format!("{} trials passed", trials.len()));
}
