//! Runs a small problem on a card and on the CPU, and compares the two.

use half::bf16;

use super::backend::{Backend, Context};
use super::run::run_on_cpu;
use crate::cpu::random_bits;
use crate::ops::Operation;
use crate::types::{DType, Error, ErrorKind, Operand, Options, Result, Tensor, Workspace, invalid};

const ALIGNMENT: usize = 256;
/// The E4M3 codes of 0 to 4, and of -1 to -3.
const SMALL_INTEGERS: [u8; 8] = [0x00, 0x38, 0x40, 0x44, 0x48, 0xB8, 0xC0, 0xC4];

/// It lays its tensors out in the arena that it gets.
pub(crate) type Problem<'a> = &'a dyn Fn(&mut Arena) -> Box<dyn Operation>;

/// The bytes of a problem's tensors, which are the same wherever they are to lie.
pub(crate) struct Arena {
    base: usize,
    bytes: Vec<u8>,
    /// Each with its offset, and its bytes.
    outputs: Vec<(DType, usize, usize)>,
}

impl Arena {
    fn at(base: usize) -> Self {
        Self { base, bytes: Vec::new(), outputs: Vec::new() }
    }

    /// Floats are from -1 to 1, scales from 1/4 to 2, and codes small, so that a product's sums are exact.
    pub fn random<const RANK: usize>(&mut self, dtype: DType, shape: [i64; RANK]) -> Tensor {
        self.filled(dtype, shape, |_, bits| match dtype {
            DType::F32 => (bits as i32 as f32 / i32::MAX as f32).to_bits(),
            DType::BF16 => bf16::from_f32(bits as i32 as f32 / i32::MAX as f32).to_bits().into(),
            DType::E4M3 => SMALL_INTEGERS[bits as usize >> 29].into(),
            DType::UE8M0X4 => 0x7D7D_7D7D + (bits >> 4 & 0x0303_0303),
            _ => bits.rotate_left(8),
        })
    }

    /// Codes of this shape, with scales for blocks of those sides.
    pub fn operand<const RANK: usize>(
        &mut self,
        dtype: DType,
        shape: [i64; RANK],
        scales: DType,
        block: [u32; 2],
    ) -> Operand {
        let (mut blocks, in_element) = (shape, if scales == DType::UE8M0X4 { 4 } else { 1 });
        blocks[RANK - 2] = (shape[RANK - 2] as u32).div_ceil(block[0]).into();
        blocks[RANK - 1] = (shape[RANK - 1] as u32).div_ceil(block[1] * in_element).into();
        let scales = match scales {
            DType::F32 => self.filled(scales, blocks, |_, bits| (125 + (bits >> 30)) << 23),
            _ => self.random(scales, blocks),
        };
        Operand { block_rows: block[0], block_k: block[1], ..Operand::new(self.random(dtype, shape), scales) }
    }

    /// They repeat to fill the shape.
    pub fn indices<const RANK: usize>(&mut self, values: &[i32], shape: [i64; RANK]) -> Tensor {
        self.filled(DType::I32, shape, |index, _| values[index % values.len()] as u32)
    }

    pub fn output<const RANK: usize>(&mut self, dtype: DType, shape: [i64; RANK]) -> Tensor {
        let (start, tensor) = (self.bytes.len(), self.filled(dtype, shape, |_, _| 0));
        self.outputs.push((dtype, start, (shape.iter().product::<i64>() * i64::from(dtype.bits()) / 8) as usize));
        tensor
    }

    /// `element` gets an index and random bits. For E2M1 it gives two.
    fn filled<const RANK: usize>(
        &mut self,
        dtype: DType,
        shape: [i64; RANK],
        element: impl Fn(usize, u32) -> u32,
    ) -> Tensor {
        let (start, size) = (self.bytes.len(), dtype.bytes() as usize);
        for index in 0..shape.iter().product::<i64>() as usize * dtype.bits() as usize / 8 / size {
            self.bytes.extend(&element(index, random_bits(start as u32, index)).to_le_bytes()[..size]);
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(ALIGNMENT), 0);
        Tensor { address: self.base + start, ..Tensor::packed(std::ptr::null::<u8>(), dtype, shape) }
    }
}

pub(crate) struct Trial {
    pub kernel: String,
    /// The largest of any output: relative for floats, and else the share of its bytes that differ.
    pub error: f64,
}

impl Context {
    pub(crate) fn trial(&self, problem: Problem, kernel: Option<&str>) -> Result<Trial> {
        let Backend::Cuda(card) = &self.0 else { return Err(invalid!("a trial needs a GPU")) };
        let (mut arena, options) = (Arena::at(ALIGNMENT), Options { kernel, ..Options::default() });
        let plan = self.explain_with(&*problem(&mut arena), options)?;
        let length = arena.bytes.len();

        let mut room = vec![0u8; length + ALIGNMENT];
        let start = room.as_ptr().align_offset(ALIGNMENT);
        let expected = &mut room[start..][..length];
        expected.copy_from_slice(&arena.bytes);
        // SAFETY: its tensors lie in `expected`.
        unsafe { run_on_cpu(&*problem(&mut Arena::at(expected.as_mut_ptr().expose_provenance())), 1)? };

        let mut found = arena.bytes;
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
