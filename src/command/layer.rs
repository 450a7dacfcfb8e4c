//! A linear layer or a layer of experts, from 16-bit tokens and random weights in a named format.

use std::fmt;

use super::product::Size;
use crate::context::arena::Arena;
use crate::ops::Operation;
use crate::ops::arguments::{Linear, Moe};
use crate::types::{DType, NamedFormat, Operand};

pub struct Layer {
    pub size: Size,
    pub format: NamedFormat,
    /// How many there are, and how many each token chooses.
    pub experts: Option<[u32; 2]>,
}

impl Layer {
    pub fn problem(&self, arena: &mut Arena) -> Box<dyn Operation> {
        let ([m, n, k], weight_only) =
            ([self.size.m, self.size.n, self.size.k].map(i64::from), self.format.weight_only);
        let tokens = arena.random(if self.format.dtype == DType::F16 { DType::F16 } else { DType::BF16 }, [m, k]);
        let Some([experts, top_k]) = self.experts else {
            let weights = self.weights(arena, [n, k]);
            return Box::new(Linear { weight_only, ..Linear::new(tokens, weights, arena.output(DType::BF16, [m, n])) });
        };
        let ids = arena.filled(DType::I32, [m, top_k.into()], |_, bits| (bits >> 8) % experts);
        let shares = arena.random(DType::F32, [m, top_k.into()]);
        let [gate_up, down] = [[2 * n, k], [k, n]].map(|[rows, k]| self.weights(arena, [experts.into(), rows, k]));
        let output = arena.output(DType::BF16, [m, k]);
        Box::new(Moe { weight_only, ..Moe::new(Operand::unscaled(tokens), ids, shares, gate_up, down, output) })
    }

    pub fn multiplications(&self) -> f64 {
        let matrices = self.experts.map_or(1.0, |[_, top_k]| 3.0 * f64::from(top_k));
        matrices * f64::from(self.size.m) * f64::from(self.size.n) * f64::from(self.size.k)
    }

    fn weights<const RANK: usize>(&self, arena: &mut Arena, shape: [i64; RANK]) -> Operand {
        let NamedFormat { dtype, scales, packing, .. } = self.format;
        match scales {
            Some((scales, block)) => Operand { packing, ..arena.operand(dtype, shape, scales, block) },
            None => Operand::unscaled(arena.random(dtype, shape)),
        }
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Size { m, n, k }, name) = (self.size, &self.format.name);
        match self.experts {
            None => write!(f, "A linear layer in {name} with {}", self.size),
            Some([experts, top_k]) => {
                write!(f, "{m} tokens of {k} through {top_k} of {experts} experts of {n} in {name}")
            }
        }
    }
}
