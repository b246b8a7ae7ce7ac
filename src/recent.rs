//! A bounded map for many readers.

use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::RwLock;

/// Keeps the values that were used most recently. Unlike a list in order of use, a look-up needs
/// only a shared lock.
#[derive(Debug)]
pub struct RecentMap<K, V> {
    capacity: usize,
    state: RwLock<State<K, V>>,
}

#[derive(Debug)]
struct State<K, V> {
    /// Each value, with the clock at its last use.
    slots: HashMap<K, (V, AtomicU64)>,
    /// Counts insertions.
    clock: u64,
}

impl<K: Eq + Hash + Clone, V: Clone> RecentMap<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, state: RwLock::new(State { slots: HashMap::default(), clock: 0 }) }
    }

    pub fn len(&self) -> usize {
        self.state.read().slots.len()
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let state = self.state.read();
        let (value, used) = state.slots.get(key)?;
        used.store(state.clock, Relaxed);
        Some(value.clone())
    }

    /// Stores what `change` makes of the key's present value, and returns it.
    pub fn update(&self, key: K, change: impl FnOnce(Option<V>) -> V) -> V {
        let mut state = self.state.write();
        let value = change(state.slots.remove(&key).map(|(value, _)| value));
        if state.slots.len() >= self.capacity {
            state.drop_oldest_quarter();
        }
        let now = AtomicU64::new(state.clock);
        state.slots.insert(key, (value.clone(), now));
        state.clock += 1;
        value
    }

    pub fn insert(&self, key: K, value: V) {
        self.update(key, |_| value);
    }

    pub fn clear(&self) {
        self.state.write().slots.clear();
    }
}

impl<K: Eq + Hash + Clone, V> State<K, V> {
    fn drop_oldest_quarter(&mut self) {
        let ages = self.slots.iter().map(|(key, (_, used))| (used.load(Relaxed), key.clone()));
        let mut ages: Vec<_> = ages.collect();
        ages.sort_unstable_by_key(|(used, _)| *used);
        for (_, key) in &ages[..ages.len().div_ceil(4)] {
            self.slots.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RecentMap;

    #[test]
    fn stays_bounded_and_keeps_what_is_in_use() {
        let map = RecentMap::new(8);
        map.insert(0, 0);
        for key in 1..100 {
            map.insert(key, key);
            assert_eq!(map.get(&0), Some(0));
            assert!(map.len() <= 8);
        }
        assert_eq!((map.get(&1), map.get(&99)), (None, Some(99)));
    }
}
