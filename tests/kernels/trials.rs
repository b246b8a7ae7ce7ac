//! Chooses the pairs of case and candidate to check, and checks them on every core.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use naiad::cuda::families::{self, Config};
use naiad::cuda::program::{Launch, Program};

use crate::case::Case;
use crate::fixture::Fixture;
use crate::{Outcome, cases};

const FAILURES_IN_FULL: usize = 6;

pub struct Trial {
    pub case: Arc<Case>,
    pub config: Config,
    pub label: String,
    fixture: Arc<OnceLock<Fixture>>,
}

impl Trial {
    /// The same case with another configuration.
    pub fn with(&self, config: Config, note: &str) -> Self {
        let label = label(&self.case, note, &config);
        Self { case: self.case.clone(), config, label, fixture: self.fixture.clone() }
    }

    pub fn program(&self) -> Outcome<Program> {
        let Case { problem, sizes, gpu, .. } = &*self.case;
        families::program(problem, &self.config, *sizes, gpu).map_err(|error| error.to_string())
    }

    pub fn family(&self) -> String {
        serde_json::to_value(self.config).unwrap()["family"].as_str().unwrap().to_owned()
    }

    pub fn fixture(&self) -> &Fixture {
        self.fixture.get_or_init(|| Fixture::new(&self.case))
    }
}

fn label(case: &Case, note: &str, config: &Config) -> String {
    format!("{} {note} {}", case.text, serde_json::to_string(config).unwrap().replace('"', ""))
}

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether the environment asks for certain trials, or for all, so that none may be left out.
pub fn are_chosen() -> bool {
    ["CASE", "DRAWS", "ONLY", "EVERY"].into_iter().any(|name| setting(name).is_some())
}

/// The cases that the environment asks for, or else the given ones.
pub fn chosen_cases(default: Vec<String>) -> Vec<Case> {
    let number = |name| setting(name).map(|text| text.parse::<usize>().expect(name));
    let patterns = match (setting("CASE"), number("DRAWS")) {
        (Some(patterns), _) => patterns.split(';').map(str::to_owned).collect(),
        (None, Some(draws)) => cases::drawn(number("SEED").unwrap_or(0) as u64, draws),
        (None, None) => default,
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
            let label = label(&case, &format!("#{rank}"), &config);
            trials.push(Trial { case: case.clone(), config, label, fixture: Arc::clone(&fixture) });
        }
    }
    let only = setting("ONLY").unwrap_or_default();
    trials.retain(|trial| only.split_whitespace().all(|word| has_word(&trial.label, word)));
    trials
}

pub fn list() -> Outcome<()> {
    of(chosen_cases(cases::layers("multiprocessors=132"))).iter().try_for_each(|trial| {
        let launches = trial.program()?.launches;
        let grids = launches.iter().map(|it| format!("{}x{}", it.grid.blocks, it.grid.threads));
        println!("{} {}", trial.label, grids.collect::<Vec<_>>().join(" "));
        Ok(())
    })
}

/// Keeps each case's first candidate of each family, and one other that changes from case to case.
pub fn thin(trials: &mut Vec<Trial>) {
    let mut keep = Vec::new();
    for (turn, of_case) in trials.chunk_by(|a, b| Arc::ptr_eq(&a.case, &b.case)).enumerate() {
        let mut families = HashSet::new();
        let is_kept = |(rank, trial): (usize, &Trial)| {
            families.insert(trial.family()) || rank == turn % of_case.len()
        };
        keep.extend(of_case.iter().enumerate().map(is_kept));
    }
    let mut keep = keep.into_iter();
    trials.retain(|_| keep.next() == Some(true));
}

/// Keeps the first trial that runs each kernel of each family, for each value of `kind`.
pub fn keep_one_of_each_kernel<Kind: Hash + Eq>(
    trials: &mut Vec<Trial>,
    kind: impl Fn(&Trial, &Launch) -> Kind,
) {
    let mut seen = HashSet::new();
    trials.retain(|trial| {
        let known = seen.len();
        for launch in trial.program().expect("a candidate has a program").launches {
            seen.insert((trial.family(), kind(trial, &launch), launch.kernel.name));
        }
        seen.len() > known
    });
}

fn has_word(label: &str, word: &str) -> bool {
    match word.strip_prefix('!') {
        Some(excluded) => !has_word(label, excluded),
        None => label.split([' ', ',', '{', '}']).any(|own| {
            own == word || own.strip_prefix("family:").is_some_and(|name| name.starts_with(word))
        }),
    }
}

/// Checks every trial, and reports failures as they come.
pub fn check_all(trials: &[Trial], check: impl Fn(&Trial) -> Outcome + Sync) -> Outcome<()> {
    if trials.is_empty() {
        return Err("ONLY leaves no trial".into());
    }
    let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        while let Some(trial) = trials.get(next.fetch_add(1, Ordering::Relaxed)) {
            let start = Instant::now();
            match check(trial) {
                Ok(summary) if setting("VERBOSE").is_some() => {
                    eprintln!("ok {}: {summary} ({:.1?})", trial.label, start.elapsed());
                }
                Ok(_) => {}
                Err(report) => {
                    let in_full = failures.fetch_add(1, Ordering::Relaxed) < FAILURES_IN_FULL;
                    let lines: Vec<_> = report.lines().take(if in_full { 40 } else { 1 }).collect();
                    eprintln!("FAILED {}\n    {}", trial.label, lines.join("\n    "));
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let summary = format!("{} of {} trials failed", failures.load(Ordering::Relaxed), trials.len());
    eprintln!("{summary}");
    if failures.into_inner() == 0 { Ok(()) } else { Err(summary) }
}
