//! Runs a small problem on a card and on the CPU, and compares the two.

use half::bf16;

use super::arena::{ALIGNMENT, Arena, Problem};
use super::backend::{Backend, Context};
use super::run::run_on_cpu;
use crate::types::{DType, Error, ErrorKind, Options, Result, Workspace, invalid};

/// A sum that differs in its last bit can flip a code of E4M3. A wrong layout is off by about 1.
pub(crate) const LARGEST_ERROR: f64 = 0.02;

pub(crate) struct Trial {
    pub kernel: String,
    /// The largest of any output: relative for floats, and else the share of its bytes that differ.
    pub error: f64,
}

impl Context {
    pub(crate) fn trial(&self, problem: Problem, options: Options, threads: usize) -> Result<Trial> {
        let Backend::Cuda(card) = &self.0 else { return Err(invalid!("a trial needs a GPU")) };
        let mut arena = Arena::at(ALIGNMENT);
        let plan = self.explain_with(&*problem(&mut arena), options)?;
        let (length, mut found) = (arena.length, Arena::bytes_of(problem));

        let mut room = vec![0u8; length + ALIGNMENT];
        let start = room.as_ptr().align_offset(ALIGNMENT);
        let expected = &mut room[start..][..length];
        expected.copy_from_slice(&found);
        // SAFETY: its tensors lie in `expected`.
        unsafe { run_on_cpu(&*problem(&mut Arena::at(expected.as_mut_ptr().expose_provenance())), threads)? };

        found.resize(length + plan.workspace_bytes as usize, 0);
        card.device.round_trip(&mut found, |base, stream| {
            let workspace = Workspace { address: base + length, bytes: plan.workspace_bytes };
            // SAFETY: its tensors and its workspace lie in the copy.
            unsafe { card.run(&*problem(&mut Arena::at(base)), Options { workspace, ..options }, stream) }
        })?;

        let mut error = 0.0f64;
        for (dtype, start, bytes) in arena.outputs {
            let (found, expected) = (&mut found[start..][..bytes], &expected[start..][..bytes]);
            error = error.max(difference(dtype, found, expected));
            found.copy_from_slice(expected);
        }
        if found[..length] != *expected {
            return Err(Error::new(ErrorKind::Internal, format!("{} wrote outside its outputs", plan.kernel)));
        }
        Ok(Trial { kernel: plan.kernel, error })
    }
}

fn difference(dtype: DType, found: &[u8], expected: &[u8]) -> f64 {
    let values = |bytes: &[u8]| -> Vec<f64> {
        match dtype {
            DType::F32 => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).into()).collect(),
        }
    };
    if !matches!(dtype, DType::F32 | DType::BF16) {
        return found.iter().zip(expected).filter(|(first, second)| first != second).count() as f64
            / found.len() as f64;
    }
    let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
    for (found, expected) in values(found).into_iter().zip(values(expected)) {
        error += if found == expected { 0.0 } else { (found - expected).powi(2) };
        size += if expected.is_finite() { expected * expected } else { 0.0 };
    }
    // Unlike a NaN, infinity is the largest.
    (error / size).sqrt().min(f64::INFINITY)
}
