//! Remembers recent results in fixed memory. A new key takes over the slot of an old one.

use std::hash::{Hash, Hasher};
use std::sync::{Mutex, MutexGuard, PoisonError};

const WAYS: usize = 4;
const SCATTER: u64 = 0x9E37_79B9_7F4A_7C15;

struct Set<Key, Value> {
    slots: [Option<(Key, Value)>; WAYS],
    oldest: usize,
}

pub(crate) struct Cache<Key, Value, const SETS: usize>(Box<[Mutex<Set<Key, Value>>]>);

impl<Key: Eq + Hash, Value: Clone, const SETS: usize> Cache<Key, Value, SETS> {
    pub fn new() -> Self {
        Self((0..SETS).map(|_| Mutex::new(Set { slots: [const { None }; WAYS], oldest: 0 })).collect())
    }

    pub fn get(&self, key: &Key) -> Option<Value> {
        self.set_of(key).slots.iter().flatten().find(|(known, _)| known == key).map(|(_, value)| value.clone())
    }

    pub fn insert(&self, key: Key, value: Value) {
        let set = &mut *self.set_of(&key);
        if let Some((_, known)) = set.slots.iter_mut().flatten().find(|(known, _)| *known == key) {
            return *known = value;
        }
        set.slots[set.oldest] = Some((key, value));
        set.oldest = (set.oldest + 1) % WAYS;
    }

    fn set_of(&self, key: &Key) -> MutexGuard<'_, Set<Key, Value>> {
        let mut hasher = Mixer(0);
        key.hash(&mut hasher);
        self.0[hasher.finish() as usize % SETS].lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The standard hasher would cost more than the rest of the look-up.
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.write_u64(u64::from_ne_bytes(word)));
        rest.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, word: u32) {
        self.write_u64(word.into());
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = self.0.rotate_left(23).wrapping_add(word.wrapping_mul(SCATTER));
    }

    fn finish(&self) -> u64 {
        self.0.wrapping_mul(SCATTER) >> 32
    }
}
