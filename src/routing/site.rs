//! The calls of one signature, from the first to the verdict.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::call::{Interception, Subject, Workload};
use super::contest::{Contender, Contest, Lap};
use super::mode::Mode;
use crate::cuda::driver::StreamState;
use crate::problem::DType;
use crate::registry::{Device, Matchup, Score, Verdict};
use crate::report::report;
use crate::store::Store;
use crate::{Error, Result, background};

/// Why a call stayed with PyTorch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Cause {
    First,
    Compiling,
    Timing,
    Slower,
    Unproven,
    Foreign,
    Failed,
}

impl Cause {
    const ALL: [Self; 7] = {
        use Cause::*;
        [First, Compiling, Timing, Slower, Unproven, Foreign, Failed]
    };
}

/// What to do with one call.
enum Ruling {
    Leave(Cause),
    Take,
    Time(Contender),
}

pub struct Site {
    pub subject: Box<dyn Subject>,
    /// Since the last reset, by [`Contender`].
    calls: [AtomicU64; 2],
    latest_cause: AtomicU8,
    latest_failure: Mutex<Option<Error>>,
    /// Whether that failure would come again.
    is_refused: AtomicBool,
    workload: OnceLock<Result<Workload>>,
    is_preparing: AtomicBool,
    /// Set once Naiad's kernels are loaded.
    matchup: OnceLock<Matchup>,
    contest: Mutex<Contest>,
    score: OnceLock<Score>,
}

impl Site {
    pub fn new(subject: Box<dyn Subject>) -> Self {
        let (calls, latest_cause, latest_failure, is_refused, workload) = Default::default();
        let (is_preparing, matchup, contest, score) = Default::default();
        Self {
            subject,
            calls,
            latest_cause,
            latest_failure,
            is_refused,
            workload,
            is_preparing,
            matchup,
            contest,
            score,
        }
    }

    pub fn run(
        self: &Arc<Self>,
        call: &dyn Interception,
        mode: Mode,
        is_first: bool,
    ) -> Result<()> {
        let ruling = self.rule(call, mode, is_first);
        match ruling.unwrap_or_else(|error| Ruling::Leave(self.refuse(error))) {
            Ruling::Leave(cause) => self.leave(call, cause),
            Ruling::Take => self.take(call, mode == Mode::Always).map(drop),
            Ruling::Time(contender) => self.time(call, contender),
        }
    }

    #[inline]
    fn rule(self: &Arc<Self>, call: &dyn Interception, mode: Mode, first: bool) -> Result<Ruling> {
        if self.is_refused.load(Relaxed) {
            return Ok(Ruling::Leave(Cause::Failed));
        } else if mode == Mode::Always {
            return self.workload().map(|_| Ruling::Take);
        } else if self.subject.is_deterministic() {
            return self.bet();
        } else if self.score.get().is_some_and(|score| !score.naiad_wins) {
            return Ok(Ruling::Leave(Cause::Slower));
        }
        let state = match self.subject.device().gpu()? {
            Some(gpu) => gpu.device().state_of(call.stream()?)?,
            None => StreamState::Ordinary,
        };
        match state {
            StreamState::Foreign => Ok(Ruling::Leave(Cause::Foreign)),
            StreamState::Capturing => self.rule_for_graph(),
            StreamState::Ordinary if first => Ok(Ruling::Leave(Cause::First)),
            StreamState::Ordinary => self.rule_by_contest(),
        }
    }

    /// A graph keeps whichever kernel it captures, so what has been compiled by now plays no part.
    fn rule_for_graph(&self) -> Result<Ruling> {
        if self.score.get().is_none() {
            self.consult()?;
        }
        self.score.get().map_or_else(|| self.bet(), |score| Ok(Self::follow(score)))
    }

    /// For calls that can be neither timed nor put off. Naiad is known to lose in float64, and has
    /// been timed on no GPU but Hopper.
    fn bet(&self) -> Result<Ruling> {
        let problems = &self.workload()?.problems;
        let is_likely = self.subject.device().gpu()?.is_none_or(|it| it.gpu().is_hopper())
            && problems.iter().all(|problem| problem.numerics().dtype != DType::Float64);
        Ok(if is_likely { Ruling::Take } else { Ruling::Leave(Cause::Unproven) })
    }

    fn follow(score: &Score) -> Ruling {
        if score.naiad_wins { Ruling::Take } else { Ruling::Leave(Cause::Slower) }
    }

    #[inline]
    fn rule_by_contest(self: &Arc<Self>) -> Result<Ruling> {
        if self.matchup.get().is_none() {
            self.start_preparing()?;
        }
        let Some(matchup) = self.matchup.get() else {
            let has_lost = self.score.get().is_some_and(|score| !score.naiad_wins);
            return Ok(Ruling::Leave(if has_lost { Cause::Slower } else { Cause::Compiling }));
        };
        if let Some(score) = self.score.get() {
            return Ok(Self::follow(score));
        }
        let mut contest = self.contest.lock();
        if let Some(score) = contest.settle()? {
            *contest = Contest::default();
            self.conclude(Verdict { score, matchup: matchup.clone() });
            return Ok(Self::follow(&score));
        }
        Ok(match contest.turn() {
            (contender, true) => Ruling::Time(contender),
            (Contender::Naiad, false) => Ruling::Take,
            (Contender::PyTorch, false) => Ruling::Leave(Cause::Timing),
        })
    }

    fn conclude(&self, verdict: Verdict) {
        let Verdict { score, matchup: Matchup { operator, shape, .. } } = &verdict;
        if self.score.set(*score).is_ok() {
            let Score { naiad_microseconds: own, pytorch_microseconds: other, naiad_wins } = score;
            let winner = if *naiad_wins { "Naiad" } else { "PyTorch" };
            report!(Info, "{winner} takes {operator} {shape}: {own:.1} µs, PyTorch {other:.1} µs");
            verdict.remember(&Store::shared());
        }
    }

    /// Has the kernels compiled, if the calls so far have gone without them.
    pub fn catch_up(self: &Arc<Self>) {
        let is_waiting = self.calls()[Contender::PyTorch as usize] > 0
            && [Cause::First, Cause::Compiling].contains(&self.latest_cause());
        if is_waiting && let Err(error) = self.start_preparing() {
            self.refuse(error);
        }
    }

    fn start_preparing(self: &Arc<Self>) -> Result<()> {
        if self.is_preparing.swap(true, Relaxed) {
            return Ok(());
        }
        self.workload()?;
        // The CPU compiles nothing.
        if self.subject.device() == Device::Cpu {
            return self.prepare();
        }
        let site = self.clone();
        background::start(move || {
            if let Err(error) = site.prepare() {
                site.refuse(error);
            }
        })
    }

    fn prepare(&self) -> Result<()> {
        let matchup = self.consult()?;
        if self.score.get().is_none_or(|score| score.naiad_wins) {
            let registry = self.subject.device().registry()?;
            matchup.problems.iter().try_for_each(|problem| registry.preload(problem))?;
            let _ = self.matchup.set(matchup);
        }
        Ok(())
    }

    /// Adopts the stored verdict, if there is one.
    fn consult(&self) -> Result<Matchup> {
        let (Workload { problems, peer }, subject) = (self.workload()?.clone(), &self.subject);
        let registry = subject.device().registry()?;
        let configs = problems.iter().map(|problem| registry.first_choice(problem)).collect();
        let (operator, shape) = (subject.operator().into(), subject.shape());
        let device = registry.identity().into();
        let matchup = Matchup { operator, shape, device, peer, problems, configs };
        if let Some(score) = matchup.stored_score(&Store::shared()) {
            let _ = self.score.set(score);
        }
        Ok(matchup)
    }

    fn workload(&self) -> Result<&Workload> {
        self.workload.get_or_init(|| self.subject.workload()).as_ref().map_err(Error::clone)
    }

    #[inline]
    fn leave(&self, call: &dyn Interception, cause: Cause) -> Result<()> {
        call.run_pytorch()?;
        self.latest_cause.store(cause as u8, Relaxed);
        self.calls[Contender::PyTorch as usize].fetch_add(1, Relaxed);
        Ok(())
    }

    /// Says whether Naiad did run it.
    fn take(&self, call: &dyn Interception, may_tune: bool) -> Result<bool> {
        let Err(error) = call.run_naiad(may_tune) else {
            self.calls[Contender::Naiad as usize].fetch_add(1, Relaxed);
            return Ok(true);
        };
        match error {
            // These may belong to this call alone.
            Error::Argument { .. } | Error::OutOfMemory { .. } | Error::Torch(_) => {
                *self.latest_failure.lock() = Some(error);
            }
            _ => _ = self.refuse(error),
        }
        self.leave(call, Cause::Failed).map(|()| false)
    }

    fn time(&self, call: &dyn Interception, contender: Contender) -> Result<()> {
        let start = || {
            let gpu = self.subject.device().gpu()?.map(|backend| backend.device());
            let stream = gpu.map(|_| call.stream()).transpose()?;
            Ok((Lap::start(gpu.zip(stream))?, stream))
        };
        let (lap, stream) = match start() {
            Ok(started) => started,
            Err(error) => return self.leave(call, self.refuse(error)),
        };
        match contender {
            Contender::PyTorch => self.leave(call, Cause::Timing)?,
            Contender::Naiad if self.take(call, false)? => {}
            // A failure can cost more than a call, as when the allocator empties its cache.
            Contender::Naiad => self.is_refused.store(true, Relaxed),
        }
        match lap.stop(stream) {
            Ok(lap) => self.contest.lock().note(contender, lap),
            Err(error) => _ = self.refuse(error),
        }
        Ok(())
    }

    /// Leaves this and all later calls with PyTorch.
    #[cold]
    fn refuse(&self, error: Error) -> Cause {
        if !background::is_stopping() {
            let (operator, subject) = (self.subject.operator(), &self.subject);
            report!(Info, "PyTorch keeps {operator} {}: {error}", subject.shape());
        }
        *self.latest_failure.lock() = Some(error);
        self.is_refused.store(true, Relaxed);
        Cause::Failed
    }

    fn latest_cause(&self) -> Cause {
        Cause::ALL[usize::from(self.latest_cause.load(Relaxed))]
    }

    /// Those that Naiad ran, and those that PyTorch did.
    pub fn calls(&self) -> [u64; 2] {
        self.calls.each_ref().map(|calls| calls.load(Relaxed))
    }

    /// The same, and starts the counts again.
    pub fn take_calls(&self) -> [u64; 2] {
        self.calls.each_ref().map(|calls| calls.swap(0, Relaxed))
    }

    pub fn score(&self) -> Option<Score> {
        self.score.get().copied()
    }

    /// Whether later calls will all go the same way. `on_pytorch` counts those that it has left.
    pub fn is_settled(&self, on_pytorch: u64) -> bool {
        let is_new = || on_pytorch > 0 && self.latest_cause() == Cause::First;
        self.is_refused.load(Relaxed)
            || match (self.score(), self.is_preparing.load(Relaxed)) {
                (Some(score), true) => !score.naiad_wins || self.matchup.get().is_some(),
                (None, true) => false,
                (_, false) => !is_new() || self.workload().is_err(),
            }
    }

    /// Why the latest call that stayed with PyTorch did so or, if there is one, why all will.
    pub fn reason(&self) -> String {
        let is_refused = self.is_refused.load(Relaxed);
        match (if is_refused { Cause::Failed } else { self.latest_cause() }, self.score()) {
            (Cause::First, _) => match self.workload() {
                Ok(_) => "the first call of a shape".into(),
                Err(error) => error.to_string(),
            },
            (Cause::Compiling, _) => "its kernels were compiling".into(),
            (Cause::Slower, Some(Score { naiad_microseconds, pytorch_microseconds, .. })) => {
                format!(
                    "no clear win: Naiad {naiad_microseconds:.1} µs, PyTorch {pytorch_microseconds:.1} µs"
                )
            }
            (Cause::Timing | Cause::Slower, _) => "the two were being timed".into(),
            (Cause::Unproven, _) => "it cannot be timed, and PyTorch is likely to be faster".into(),
            (Cause::Foreign, _) => "it ran in a green or other secondary CUDA context".into(),
            (Cause::Failed, _) => {
                self.latest_failure.lock().as_ref().map(Error::to_string).unwrap_or_default()
            }
        }
    }
}
