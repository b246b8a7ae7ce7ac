//! One device's plans, and how each is chosen.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choices::{Choice, Choices};
use super::entry::{Entry, Explain, Origin};
use super::shapes::{ProcessorKind, Recorder};
use super::summary::summary;
use super::validate::validate;
use super::{keys, tuner};
use crate::backend::{Backend, Invocation, Sizes};
use crate::problem::Problem;
use crate::recent::RecentMap;
use crate::report::report;
use crate::store::Store;
use crate::{Error, Result, parallel};

pub const MAX_PLANS: usize = 4096;
const MAX_LAYERS: usize = 1024;
const MAX_SEARCHES: usize = 1024;
/// Each is compiled while the caller waits.
const SPARE_GUESSES: usize = 3;
/// How many image sizes of one layer get kernels of their own.
pub const FIXED_SIZES: usize = 3;
/// The same for a caller who tunes, and so has chosen speed over the time that a new size takes.
pub const FIXED_SIZES_WHEN_TUNING: usize = 8;

thread_local! {
    /// Overrides the choice of plan for this thread's calls.
    pub static FORCED: Cell<Option<Forced>> = const { Cell::new(None) };
    /// The plan of this thread's latest call.
    pub static LAST: RefCell<Option<Arc<dyn Explain>>> = const { RefCell::new(None) };
}

/// A candidate, by its place in the back end's list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Forced {
    pub candidate: usize,
    pub sizes: Sizes,
}

/// The configurations that a call would try in turn, until the compiler leaves one sound.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast<Config> {
    pub problem: Problem,
    pub sizes: Sizes,
    pub configs: Vec<Config>,
}

/// A registry of any back end.
pub trait AnyRegistry: Send + Sync {
    fn run(&self, call: Invocation, tune: bool) -> Result<()>;

    /// Finds and stores the fastest candidate, unless one is stored already.
    fn tune(&self, call: Invocation, sizes: Sizes) -> Result<()>;

    /// What an untuned first call of the problem would compile, if anything.
    fn forecast(&self, problem: &Problem) -> Option<Forecast<Value>>;

    /// The configuration that such a call would try first.
    fn first_choice(&self, problem: &Problem) -> Value;

    /// Compiles and loads its kernels, so that the call need not wait.
    fn preload(&self, problem: &Problem) -> Result<()>;

    fn identity(&self) -> &str;

    fn plans(&self) -> usize;

    /// How many candidates have been timed.
    fn trials(&self) -> usize;

    /// Stores a choice that was made elsewhere, if it applies.
    fn adopt(&self, choice: Choice) -> Result<()>;

    /// Drops all that is held in memory, as if the process were new.
    fn forget(&self);
}

pub struct Registry<B: Backend> {
    backend: Arc<B>,
    plans: RecentMap<(Problem, Option<Forced>), Arc<Entry<B>>>,
    /// The first shapes that each layer was seen with.
    layers: RecentMap<Problem, Vec<Problem>>,
    /// A search for candidates can take milliseconds, which a bucket's problems need not each spend.
    searches: RecentMap<(Problem, Sizes), Arc<[B::Config]>>,
    /// The first problem of each bucket, whose best guess serves the others.
    leaders: RecentMap<(Problem, Sizes), Problem>,
    choices: Choices,
    /// Held while tuning, so that threads neither repeat nor disturb each other's measurements.
    tuning: Mutex<()>,
    trials: AtomicUsize,
    recorder: Option<(ProcessorKind, Arc<Recorder>)>,
}

impl<B: Backend + 'static> Registry<B> {
    pub fn new(backend: B, store: Arc<Store>) -> Self {
        Self {
            backend: Arc::new(backend),
            plans: RecentMap::new(MAX_PLANS),
            layers: RecentMap::new(MAX_LAYERS),
            searches: RecentMap::new(MAX_SEARCHES),
            leaders: RecentMap::new(MAX_SEARCHES),
            choices: Choices::new(store),
            tuning: Mutex::new(()),
            trials: AtomicUsize::new(0),
            recorder: None,
        }
    }

    /// Notes each problem that could be tuned.
    pub fn recording(self, device: ProcessorKind, recorder: Option<Arc<Recorder>>) -> Self {
        Self { recorder: recorder.map(|recorder| (device, recorder)), ..self }
    }

    fn launch(&self, entry: Arc<Entry<B>>, call: Invocation) -> Result<()> {
        let outcome = self.backend.run(&entry.plan, call);
        // This fails only in a thread that is ending.
        let _ = LAST.try_with(|last| last.replace(Some(entry)));
        outcome
    }

    /// Makes and keeps the plan for a call that has none, or only a guess when it asks for tuning.
    #[cold]
    fn plan(&self, call: Invocation, forced: Option<Forced>, tune: bool) -> Result<Arc<Entry<B>>> {
        let problem = call.problem();
        let upcoming = if forced.is_none() { self.upcoming(call, tune) } else { Vec::new() };
        let choose = || self.choose(call, forced, tune);
        let entry =
            parallel::alongside(&upcoming, |later| drop(self.prepare(later, tune)), choose)?;
        let Entry { origin, sizes, config, .. } = &entry;
        report!(Debug, "plan for {}: {} ({origin:?}, {sizes:?})", summary(problem), json!(config));
        Ok(self.plans.update((*problem, forced), |other| match other {
            // Another thread may have finished tuning meanwhile.
            Some(other) if other.origin != Origin::Heuristic => other,
            _ => Arc::new(entry),
        }))
    }

    fn choose(&self, call: Invocation, forced: Option<Forced>, tune: bool) -> Result<Entry<B>> {
        let problem = call.problem();
        if let Some(forced) = forced {
            return self.forced(problem, forced);
        }
        if problem.numerics().deterministic {
            return self.deterministic(problem);
        }
        if !problem.is_tunable() {
            return self.untunable(problem);
        }
        let sizes = self.sizes_for(problem, tune);
        if let Some((device, recorder)) = &self.recorder {
            recorder.note(*device, problem, sizes);
        }
        match self.stored(problem) {
            Some(entry) => Ok(entry),
            None if tune && self.backend.can_time(call) => self.tuned(call, sizes),
            None => self.untuned(problem, sizes),
        }
    }

    /// The problems to prepare on other cores while the call's own plan is made.
    fn upcoming(&self, call: Invocation, tune: bool) -> Vec<Problem> {
        let mut upcoming = if B::COMPILES { call.host().upcoming() } else { Vec::new() };
        upcoming.retain(|problem| self.plans.get(&(*problem, None)).is_none());
        // Tuning fills the cores by itself, and its measurements must not be disturbed.
        let will_time = || {
            tune && !call.problem().numerics().deterministic
                && self.choices_for(call.problem()).next().is_none()
                && self.backend.can_time(call)
        };
        if !upcoming.is_empty() && (parallel::threads() == 1 || will_time()) {
            upcoming.clear();
        }
        upcoming
    }

    /// Has the back end compile what [`Self::choose`] will pick. Keeping and recording the plan are
    /// left to the problem's own call, which may never come.
    fn prepare(&self, problem: &Problem, tune: bool) -> Result<Entry<B>> {
        if problem.numerics().deterministic {
            return self.deterministic(problem);
        }
        if !problem.is_tunable() {
            return self.untunable(problem);
        }
        let sizes = self.sizes_for(problem, tune);
        self.stored(problem).map_or_else(|| self.untuned(problem, sizes), Ok)
    }

    /// The configurations that an untuned call would try, in turn.
    fn foresee(&self, problem: &Problem) -> (Sizes, Arc<[B::Config]>) {
        let guesses = |leader, sizes| (sizes, self.candidates(&leader, sizes));
        if problem.numerics().deterministic || !problem.is_tunable() {
            return guesses(*problem, Sizes::Varying);
        }
        let stored = |choice: Choice| Some((choice.sizes, [self.config_of(&choice).ok()?].into()));
        let sizes = self.sizes_for(problem, false);
        let untuned = || guesses(self.leader(problem, sizes), sizes);
        self.choices_for(problem).find_map(stored).unwrap_or_else(untuned)
    }

    fn untuned(&self, problem: &Problem, sizes: Sizes) -> Result<Entry<B>> {
        let (leader, origin) = (self.leader(problem, sizes), Origin::Heuristic);
        match self.first_sound(problem, &self.candidates(&leader, sizes), sizes, origin) {
            Err(Error::Inapplicable(_)) => self.guess(problem, sizes, origin),
            entry => entry,
        }
    }

    /// Its sizes are run-time values, and it has no stored choice, so there is nothing to note.
    fn untunable(&self, problem: &Problem) -> Result<Entry<B>> {
        self.guess(problem, Sizes::Varying, Origin::Heuristic)
    }

    fn deterministic(&self, problem: &Problem) -> Result<Entry<B>> {
        // Not even the choice of sizes may depend on what the process has seen.
        self.guess(problem, Sizes::Varying, Origin::Deterministic)
    }

    /// Notes the problem's shape, and says whether its layer has had too many to compile for each.
    fn sizes_for(&self, problem: &Problem, tune: bool) -> Sizes {
        let shape = keys::shape(problem);
        let limit = if tune { FIXED_SIZES_WHEN_TUNING } else { FIXED_SIZES };
        let shapes = self.layers.update(keys::layer(problem), |shapes| {
            let mut shapes = shapes.unwrap_or_default();
            if shapes.len() < limit && !shapes.contains(&shape) {
                shapes.push(shape);
            }
            shapes
        });
        if shapes.contains(&shape) { Sizes::Fixed } else { Sizes::Varying }
    }

    fn forced(&self, problem: &Problem, Forced { candidate, sizes }: Forced) -> Result<Entry<B>> {
        let candidates = self.candidates(problem, sizes);
        let config = candidates.get(candidate).ok_or_else(|| {
            let count = candidates.len();
            Error::Request(format!("candidate {candidate} is forced, but there are only {count}"))
        })?;
        self.build(problem, config.clone(), sizes, Origin::Forced)
    }

    fn guess(&self, problem: &Problem, sizes: Sizes, origin: Origin) -> Result<Entry<B>> {
        self.first_sound(problem, &self.candidates(problem, sizes), sizes, origin)
    }

    /// The first of `configs`, unless the compiler refuses or ruins it and not one of the next few.
    fn first_sound(
        &self,
        problem: &Problem,
        configs: &[B::Config],
        sizes: Sizes,
        origin: Origin,
    ) -> Result<Entry<B>> {
        let build = |config: &B::Config| self.build(problem, config.clone(), sizes, origin);
        let is_sound =
            |entry: &Entry<B>| !self.backend.flaw(&entry.plan).is_some_and(|flaw| flaw.is_grave);
        let first = build(configs.first().ok_or(Error::Inapplicable("there is no candidate"))?);
        match &first {
            Ok(entry) if !is_sound(entry) => {}
            Err(error @ Error::Compile(_)) => report!(Info, "passing over a guess: {error}"),
            _ => return first,
        }
        configs[1..].iter().take(SPARE_GUESSES).flat_map(build).find(is_sound).map_or(first, Ok)
    }

    fn leader(&self, problem: &Problem, sizes: Sizes) -> Problem {
        let followers = (keys::guess(problem, sizes), sizes);
        self.leaders.update(followers, |leader| leader.unwrap_or(*problem))
    }

    fn candidates(&self, problem: &Problem, sizes: Sizes) -> Arc<[B::Config]> {
        self.searches.get(&(*problem, sizes)).unwrap_or_else(|| {
            let found: Arc<[_]> = self.backend.candidates(problem, sizes).into();
            self.searches.insert((*problem, sizes), found.clone());
            found
        })
    }

    /// Looks under both kinds of sizes: the process that tuned may have met them in another order.
    fn choices_for(&self, problem: &Problem) -> impl Iterator<Item = Choice> {
        let find = |sizes| self.choices.find(self.backend.identity(), problem, sizes);
        [Sizes::Fixed, Sizes::Varying].into_iter().flat_map(find)
    }

    fn stored(&self, problem: &Problem) -> Option<Entry<B>> {
        self.choices_for(problem).find_map(|choice| {
            let built = self
                .config_of(&choice)
                .and_then(|config| self.build(problem, config, choice.sizes, Origin::Stored));
            if let Err(error) = &built {
                report!(Info, "passing over a stored choice for {}: {error}", summary(problem));
            }
            built.ok()
        })
    }

    fn tuned(&self, call: Invocation, sizes: Sizes) -> Result<Entry<B>> {
        let _alone = self.tuning.lock();
        if let Some(entry) = self.stored(call.problem()) {
            return Ok(entry);
        }
        let (winner, trials) = tuner::tune(&*self.backend, call, sizes)?;
        self.trials.fetch_add(trials, Relaxed);
        let tuner::Timed { config, plan, time, .. } = winner;
        let (backend, problem) = (self.backend.clone(), *call.problem());
        self.choices.remember(Choice {
            device: backend.identity().into(),
            config: json!(config),
            microseconds: tuner::microseconds(time),
            sizes,
            problem,
        });
        Ok(Entry { backend, problem, sizes, origin: Origin::Tuned, config, plan })
    }

    /// A choice's configuration, provided that the back end passes or offers it. No edit to a file
    /// can therefore put before a kernel what it cannot run.
    fn config_of(&self, choice: &Choice) -> Result<B::Config> {
        validate(&choice.problem)?;
        let config = B::Config::deserialize(&choice.config)
            .map_err(|error| Error::Request(format!("unknown configuration: {error}")))?;
        self.backend.check(&choice.problem, &config, choice.sizes).unwrap_or_else(|| {
            let is_offered = self.candidates(&choice.problem, choice.sizes).contains(&config);
            crate::error::require(is_offered, "it is not among the problem's candidates")
        })?;
        Ok(config)
    }

    fn build(
        &self,
        problem: &Problem,
        config: B::Config,
        sizes: Sizes,
        origin: Origin,
    ) -> Result<Entry<B>> {
        let plan = self.backend.build(problem, &config, sizes)?;
        Ok(Entry { backend: self.backend.clone(), problem: *problem, sizes, origin, config, plan })
    }
}

impl<B: Backend + 'static> AnyRegistry for Registry<B> {
    fn run(&self, call: Invocation, tune: bool) -> Result<()> {
        let forced = FORCED.get().filter(|_| call.problem().is_tunable());
        let serves = |entry: &Arc<Entry<B>>| {
            !(tune && entry.origin == Origin::Heuristic && self.backend.can_time(call))
        };
        let entry = match self.plans.get(&(*call.problem(), forced)).filter(serves) {
            Some(entry) => entry,
            None => self.plan(call, forced, tune)?,
        };
        self.launch(entry, call)
    }

    fn tune(&self, call: Invocation, sizes: Sizes) -> Result<()> {
        if !self.backend.can_time(call) {
            return Err(Error::Request("nothing can be timed while a graph is captured".into()));
        }
        let entry = Arc::new(self.tuned(call, sizes)?);
        self.plans.insert((*call.problem(), None), entry.clone());
        // A stored choice thereby shows that it runs here.
        self.launch(entry, call)
    }

    fn forecast(&self, problem: &Problem) -> Option<Forecast<Value>> {
        if !B::COMPILES || self.plans.get(&(*problem, None)).is_some() {
            return None;
        }
        let (sizes, configs) = self.foresee(problem);
        self.backend.must_compile(problem, configs.first()?, sizes).then(|| {
            let configs = configs.iter().take(1 + SPARE_GUESSES).map(|config| json!(config));
            Forecast { problem: *problem, sizes, configs: configs.collect() }
        })
    }

    fn first_choice(&self, problem: &Problem) -> Value {
        json!(self.foresee(problem).1.first())
    }

    fn preload(&self, problem: &Problem) -> Result<()> {
        self.prepare(problem, false).map(drop)
    }

    fn identity(&self) -> &str {
        self.backend.identity()
    }

    fn plans(&self) -> usize {
        self.plans.len()
    }

    fn trials(&self) -> usize {
        self.trials.load(Relaxed)
    }

    fn adopt(&self, choice: Choice) -> Result<()> {
        let config = json!(self.config_of(&choice)?);
        self.choices.save(Choice { config, ..choice })
    }

    fn forget(&self) {
        self.plans.clear();
        self.layers.clear();
        self.leaders.clear();
        self.choices.clear_memory();
        self.backend.release();
    }
}
