//! Remembers recent plans in fixed memory. A new request takes over the slot of an old one.

use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use crate::plan::{Plan, Request};
use crate::types::Result;

const SETS: usize = 1024;
const WAYS: usize = 4;

type Set = [Option<(Request, Plan)>; WAYS];

pub(super) struct PlanCache(Box<[Mutex<Set>]>);

impl PlanCache {
    pub fn new() -> Self {
        Self((0..SETS).map(|_| Mutex::new([None; WAYS])).collect())
    }

    pub fn get_or_plan(&self, request: &Request, plan: impl FnOnce() -> Result<Plan>) -> Result<Plan> {
        let mut hasher = Mixer(0);
        request.hash(&mut hasher);
        let mut set = self.0[hasher.finish() as usize % SETS].lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = set.iter().flatten().find(|(key, _)| key == request) {
            return Ok(*known);
        }
        let plan = plan()?;
        set.rotate_right(1);
        set[0] = Some((*request, plan));
        Ok(plan)
    }
}

/// The standard hasher would cost more than the rest of the look-up.
struct Mixer(u64);

impl Hasher for Mixer {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, word: u32) {
        self.0 = (self.0.rotate_left(23) ^ u64::from(word)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn finish(&self) -> u64 {
        self.0 >> 32
    }
}
