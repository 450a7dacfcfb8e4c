//! The products that a GPU runs through workspace: those whose E4M3 operands are first restaged with K contiguous or widened,
//! and sums over batches, which go by way of partial sums.

use super::steps::Steps;
use crate::spec::formats::BLOCK_BYTES;
use crate::steps::Work;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::epilogue::Epilogue;
use crate::steps::groups::Groups;
use crate::steps::operand::ScaledView;
use crate::steps::product::{KLayout, Product};
use crate::steps::scratch::{Scratch, round_up};
use crate::steps::staging::{AddPartials, Restage};
use crate::steps::view::View;
use crate::types::{DType, Result};

/// The size and the alignment of a tensor map.
const MAP_BYTES: i64 = 128;
/// Partial sums times their outputs that fill a card with tiles of 128x128. It is fixed, so that bits do not depend on
/// the card.
const OUTPUTS_AT_ONCE: u64 = 132 * 128 * 128;
const LEAST_BLOCKS_IN_PART: u32 = 8;
/// Below this, the partial sums would be a large share of the traffic, so there are half as many, of smaller tiles.
const FEW_BLOCKS_IN_PART: u32 = 32;

impl Steps<'_> {
    /// Pushes a product, with any step that it needs before or after.
    pub(super) fn product(&mut self, product: Product) -> Result<()> {
        if self.planner.is_none() || product.is_empty() || product.needs_wider_tokens() {
            return self.push(Work::Product(product));
        }
        if let parts @ 2.. = if self.options.may_split_k() { partial_sums(&product) } else { 1 } {
            let (partial, sum) = in_parts(product, parts, &mut self.scratch);
            return self.push(Work::Product(partial)).and_then(|()| self.push(Work::AddPartials(sum)));
        }
        let Some((restage, scratch)) = restaged(&product, self.scratch) else {
            return self.in_waves(product);
        };
        let product = restage.product;
        self.scratch = scratch;
        self.push(Work::Restage(restage)).and_then(|()| self.push(Work::Product(product)))
    }

    /// With tokens that a kernel takes. It pushes any step that makes them.
    pub(super) fn widened(&mut self, product: Product) -> Result<Product> {
        if self.planner.is_none() || product.is_empty() || !product.needs_wider_tokens() {
            return Ok(product);
        }
        let (a, [batches, rows, k]) = (product.a, product.a.data.extents);
        let room = claim(&mut self.scratch, DType::BF16, [batches, rows, round_up(k, 8)], batches > 1);
        let (values, block) =
            (View { extents: a.data.extents, ..room }, (a.block_rows.min(1 << 30), a.block_k.min(1 << 30)));
        self.push(Work::Cast(Cast { scales: a.scales, ..Cast::new(CastKind::Dequantize, values, a.data, block) }))?;
        Ok(Product { a: ScaledView::unscaled(values), follows_larger_m: false, ..product })
    }
}

/// Of a dense product that is not empty.
pub(super) fn needs_workspace(product: &Product, steps: &Steps) -> bool {
    steps.planner.is_some() && !product.needs_wider_tokens() && restaged(product, steps.scratch).is_some()
}

fn claim(scratch: &mut Scratch, dtype: DType, extents: [i64; 3], is_batched: bool) -> View {
    let (matrix, pitch) = (extents[1] * extents[2] * dtype.bytes(), extents[2] * dtype.bytes());
    let address = scratch.claim(if is_batched { extents[0] } else { 1 } * matrix);
    View { name: "workspace", address, dtype, extents, strides: [i64::from(is_batched) * matrix, pitch, dtype.bytes()] }
}

fn restaged(given: &Product, mut scratch: Scratch) -> Option<(Restage, Scratch)> {
    let ([batches, _, _, k], from, groups) = (given.extents, [given.a, given.b], given.k_groups().copied());
    let copies = from.map(|side| given.a.scales.is_some() && (groups.is_some() || !side.data.rows_are_contiguous()));
    if k == 0 || copies == [false; 2] {
        return None;
    }
    // Group g lies g blocks past its first scale, since on the grid two groups can share one.
    let blocks = match given.k {
        KLayout::Groups { scales: Some(scales), .. } => scales.columns.max(1) + batches,
        _ => k.div_ceil(BLOCK_BYTES),
    };
    let [a, b] = [0, 1].map(|side| {
        let View { dtype, extents: [batches, rows, _], strides, .. } = from[side].data;
        let extents = [batches, rows, i64::from(blocks) * i64::from(BLOCK_BYTES)];
        if copies[side] {
            ScaledView { data: claim(&mut scratch, dtype, extents, strides[0] != 0), ..from[side] }
        } else {
            from[side]
        }
    });
    let mut product = Product { a, b, b_is_fresh: copies[1], ..*given };
    if let KLayout::Groups { groups, k, scales, .. } = given.k {
        let runs = claim(&mut scratch, DType::I32, [1, 1, 2 * i64::from(groups.count)], false);
        // A group that lacks scales still reads one, to multiply NaN by.
        for scales in
            [&mut product.a.scales, &mut product.b.scales].into_iter().flatten().filter(|scales| scales.is_empty())
        {
            *scales = View { dtype: DType::F32, strides: [0; 3], ..runs };
        }
        let maps = scratch.claim_aligned(MAP_BYTES * 4 * i64::from(batches), MAP_BYTES as usize);
        product.k = KLayout::Groups { groups: Groups { layout: runs, ..groups }, k, scales, maps };
    }
    // The portable kernels take any strides, though not groups of E4M3.
    (groups.is_some() || product.shape().obstacle.is_none())
        .then_some((Restage { from, copies, groups, product }, scratch))
}

fn in_parts(product: Product, parts: u32, scratch: &mut Scratch) -> (Product, AddPartials) {
    let ([_, m, n, k], block) = (product.extents, product.format.block_elements());
    let blocks_in_part = (k / block).div_ceil(parts);
    let parts = (k / block).div_ceil(blocks_in_part);
    let partials = claim(scratch, DType::F32, [parts, m, n.next_multiple_of(4)].map(i64::from), true);
    let partial =
        Product { extents: [parts, m, n, blocks_in_part * block], epilogue: Epilogue::to(partials), ..product };
    (partial, AddPartials { partials, n, epilogue: product.epilogue })
}

fn partial_sums(product: &Product) -> u32 {
    let (KLayout::Summed { blocks, .. }, [_, m, n, _]) = (product.k, product.extents) else { return 1 };
    let outputs = (u64::from(m) * u64::from(n)).max(1).next_multiple_of(128 * 128);
    let parts = (OUTPUTS_AT_ONCE / outputs) as u32;
    let parts = if blocks / parts.max(1) < FEW_BLOCKS_IN_PART { parts / 2 } else { parts };
    parts.min(blocks / LEAST_BLOCKS_IN_PART).max(1)
}
