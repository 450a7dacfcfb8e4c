//! The products that a GPU runs through workspace: those whose E4M3 operands are first restaged with K contiguous, and
//! sums over batches, which go by way of partial sums.

use super::shape::Runs;
use super::{BLOCK_BYTES, GemmProblem, Groups, View};
use crate::types::{DType, Options};

/// Of each part of the workspace, if its start is.
const ALIGNMENT: i64 = 256;
/// The size and the alignment of a tensor map.
const MAP_BYTES: i64 = 128;
/// Partial sums times their outputs that fill a card with tiles of 128x128. It is fixed, so that bits do not depend on
/// the card.
const OUTPUTS_AT_ONCE: u64 = 132 * 128 * 128;
const LEAST_BLOCKS_IN_PART: u32 = 8;
/// Below this, the partial sums would be a large share of the traffic, so there are half as many, of smaller tiles.
const FEW_BLOCKS_IN_PART: u32 = 32;
/// From this on, there are twice as many, of larger tiles, which read less twice.
const MANY_BLOCKS_IN_PART: u32 = 256;

/// A product between its kernels.
pub(crate) struct Staged {
    pub product: GemmProblem,
    /// Whether A and B are restaged into the product's views.
    pub restaged: [bool; 2],
    /// Whether the product's output is partial sums.
    pub has_partials: bool,
    /// With groups along K, the address of their tensor maps; else 0.
    pub group_maps: usize,
    pub bytes: i64,
}

impl Staged {
    /// `None` if the product needs no workspace.
    pub fn new(problem: &GemmProblem, options: &Options) -> Option<Self> {
        let shape = &problem.shape;
        let restaged = [&problem.a, &problem.b]
            .map(|operand| problem.a.scales.is_some() && (shape.runs.is_some() || !operand.data.rows_are_contiguous()));
        let parts = if options.may_split_k() { partial_sums(problem) } else { 1 };
        if shape.k == 0 || (restaged == [false; 2] && parts == 1) {
            return None;
        }
        let mut staged = Self { product: *problem, restaged, has_partials: parts > 1, group_maps: 0, bytes: 0 };
        if parts > 1 {
            staged.divert_output(parts, options.workspace.address);
        } else {
            staged.restage(options.workspace.address);
        }
        staged.product.note_layouts();
        // The portable kernels take any strides, though not groups of E4M3.
        (staged.product.shape.obstacle.is_none() || shape.runs.is_some()).then_some(staged)
    }

    /// A kernel without tensor maps finds each group's blocks by a batch stride.
    pub fn product_without_maps(&self) -> GemmProblem {
        let mut product = self.product;
        if product.group_scales.is_some() {
            (product.a.data.strides[0], product.b.data.strides[0]) = (BLOCK_BYTES.into(), BLOCK_BYTES.into());
        }
        product
    }

    fn claim(&mut self, start: usize, dtype: DType, extents: [i64; 3], is_batched: bool) -> View {
        let [batches, rows, pitch] = [extents[0], extents[1], extents[2] * dtype.bytes()];
        let address = start.wrapping_add(self.bytes as usize);
        self.bytes += (if is_batched { batches } else { 1 } * rows * pitch + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        View {
            name: "workspace",
            address: address & !15,
            dtype,
            extents,
            strides: [i64::from(is_batched) * rows * pitch, pitch, dtype.bytes()],
        }
    }

    fn restage(&mut self, start: usize) {
        let shape = self.product.shape;
        // Group g lies g blocks past its first scale, since on the grid two groups can share one.
        let blocks = self
            .product
            .group_scales
            .map_or(shape.k.div_ceil(BLOCK_BYTES), |scales| scales.columns.max(1) + shape.batches);
        let mut views = [self.product.a.data, self.product.b.data];
        for (view, _) in views.iter_mut().zip(self.restaged).filter(|(_, is_restaged)| *is_restaged) {
            let extents = [view.extents[0], view.extents[1], i64::from(blocks) * i64::from(BLOCK_BYTES)];
            *view = self.claim(start, view.dtype, extents, view.strides[0] != 0);
        }
        [self.product.a.data, self.product.b.data] = views;
        self.product.shape.b_is_fresh |= self.restaged[1];
        if let Some(groups) = self.product.groups.filter(|_| shape.runs.is_some()) {
            let runs = self.claim(start, DType::I32, [1, 1, 2 * i64::from(groups.count)], false);
            self.product.groups = Some(Groups { layout: runs, ..groups });
            // A group that lacks scales still reads one, to multiply NaN by.
            for scales in [&mut self.product.a.scales, &mut self.product.b.scales].into_iter().flatten() {
                if scales.is_empty() {
                    *scales = View { dtype: DType::F32, strides: [0; 3], ..runs };
                }
            }
            self.group_maps = start.wrapping_add((self.bytes + MAP_BYTES - 1) as usize) & !(MAP_BYTES as usize - 1);
            self.bytes += MAP_BYTES * (4 * i64::from(shape.batches) + 1);
        }
    }

    fn divert_output(&mut self, parts: u32, start: usize) {
        let mut shape = self.product.shape;
        let blocks_in_part = shape.k_blocks().div_ceil(parts);
        shape.batches = shape.k_blocks().div_ceil(blocks_in_part);
        shape.k = blocks_in_part * shape.block_elements();
        let d =
            self.claim(start, DType::F32, [shape.batches, shape.m, shape.n.next_multiple_of(4)].map(i64::from), true);
        self.product = GemmProblem { d, c: None, bias: None, gaps: None, shape, ..self.product };
    }
}

fn partial_sums(problem: &GemmProblem) -> u32 {
    let Some(Runs::Summed { blocks, .. }) = problem.shape.runs else { return 1 };
    let outputs = (u64::from(problem.shape.m) * u64::from(problem.shape.n)).max(1).next_multiple_of(128 * 128);
    let parts = (OUTPUTS_AT_ONCE / outputs) as u32;
    match blocks / parts.max(1) {
        ..FEW_BLOCKS_IN_PART => parts / 2,
        MANY_BLOCKS_IN_PART.. if problem.shape.m.min(problem.shape.n) > 128 => 2 * parts,
        _ => parts,
    }
    .min(blocks / LEAST_BLOCKS_IN_PART)
    .max(1)
}
