//! Tuning results, in memory and on disk.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::keys;
use crate::Result;
use crate::backend::Sizes;
use crate::problem::Problem;
use crate::recent::RecentMap;
use crate::store::{Key, Shelf, Store};

const BUCKETS_IN_MEMORY: usize = 4096;
/// A bucket gains a second choice only for a problem that its first cannot run.
const CHOICES_IN_BUCKET: usize = 8;

/// The fastest configuration that was found for a problem.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choice {
    /// The back end's identity.
    pub device: String,
    pub config: Value,
    pub microseconds: f64,
    pub sizes: Sizes,
    pub problem: Problem,
}

impl Choice {
    fn key(&self) -> Key {
        key(&self.device, &self.problem, self.sizes)
    }
}

#[derive(Debug)]
pub struct Choices {
    store: Arc<Store>,
    memory: RecentMap<Key, Arc<[Choice]>>,
}

impl Choices {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, memory: RecentMap::new(BUCKETS_IN_MEMORY) }
    }

    /// The choices of the problem's bucket, with the problem's own first.
    pub fn find(&self, device: &str, problem: &Problem, sizes: Sizes) -> Vec<Choice> {
        let key = key(device, problem, sizes);
        let bucket = self.memory.get(&key).or_else(|| {
            let bucket: Arc<[_]> = decode(&self.store.read(Shelf::Choices, &key)?).into();
            self.memory.insert(key, bucket.clone());
            Some(bucket)
        });
        let mut choices = bucket.unwrap_or_default().to_vec();
        choices.sort_by_key(|choice| choice.problem != *problem);
        choices
    }

    /// Keeps a choice, on disk if that is possible.
    pub fn remember(&self, choice: Choice) {
        let key = choice.key();
        self.store.offer(Shelf::Choices, &key, &self.merge(&key, choice));
    }

    /// Keeps a choice on disk, or fails.
    pub fn save(&self, choice: Choice) -> Result<()> {
        let key = choice.key();
        self.store.write(Shelf::Choices, &key, &self.merge(&key, choice))
    }

    pub fn clear_memory(&self) {
        self.memory.clear();
    }

    /// Adds a choice to its bucket in memory, and returns the bucket as it is to be stored.
    fn merge(&self, key: &Key, choice: Choice) -> Vec<u8> {
        let stored = self.store.peek(Shelf::Choices, key).map(|payload| decode(&payload));
        let bucket = self.memory.update(key.clone(), |known| {
            let mut bucket = vec![choice];
            for other in known.unwrap_or_default().iter().chain(stored.iter().flatten()) {
                if bucket.iter().all(|kept| kept.problem != other.problem) {
                    bucket.push(other.clone());
                }
            }
            bucket.into_iter().take(CHOICES_IN_BUCKET).collect()
        });
        json!(*bucket).to_string().into_bytes()
    }
}

/// Every choice on disk that is filed under its own key, for any device.
pub fn stored(store: &Store) -> Vec<Choice> {
    let mut choices = Vec::new();
    for (key, _) in store.list(Shelf::Choices) {
        let bucket = decode(&store.peek(Shelf::Choices, &key).unwrap_or_default());
        choices.extend(bucket.into_iter().filter(|choice| choice.key() == key));
    }
    choices
}

/// Names no release, so that results outlive an upgrade. Each is validated before it is used.
fn key(device: &str, problem: &Problem, sizes: Sizes) -> Key {
    let bucket = json!([sizes, keys::bucket(problem, sizes)]).to_string();
    Key::new([device, &bucket])
}

fn decode(payload: &[u8]) -> Vec<Choice> {
    let mut bucket: Vec<Choice> = serde_json::from_slice(payload).unwrap_or_default();
    bucket.retain(|choice| super::validate::validate(&choice.problem).is_ok());
    bucket
}
