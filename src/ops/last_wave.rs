//! Gives a dense product's last wave of tiles a launch of its own, where the planner finds that quicker.

use super::steps::Steps;
use crate::spec::formats::Kind;
use crate::steps::Work;
use crate::steps::epilogue::Epilogue;
use crate::steps::operand::ScaledView;
use crate::steps::product::{Fused, KLayout, Product};
use crate::steps::view::View;
use crate::types::{Operand, Result};

impl Steps<'_> {
    /// Pushes a product that needs no other step, whole or in two runs of columns.
    pub(super) fn in_waves(&mut self, product: Product) -> Result<()> {
        let options = &self.options;
        let may_cut = options.kernel.is_none() && !options.batch_invariant && can_cut(&product);
        // Two launches that overlap could hold twice an SM budget.
        let planner = self.planner.filter(|planner| may_cut && planner.gpu.has_all_sms(options.sm_budget));
        let Some(cut) = planner.and_then(|planner| planner.last_wave(&product, options)) else {
            return self.push(Work::Product(product));
        };
        self.overlap_launches();
        self.push(Work::Product(columns_of(&product, 0, cut)))?;
        self.push(Work::Product(columns_of(&product, cut, product.extents[2] - cut)))
    }
}

fn can_cut(product: &Product) -> bool {
    matches!((product.k, product.fused, product.rows), (KLayout::Whole, Fused::Nothing, None))
        && matches!(product.format.kind(), Kind::ScaledE4m3 | Kind::SixteenBit)
        && product.extents[0] == 1
        && product.epilogue.gaps.is_none()
        // Its random bits go by the column.
        && !product.epilogue.rounds_stochastically
        && !product.is_empty()
}

fn columns_of(product: &Product, first: u32, count: u32) -> Product {
    let (Product { b, epilogue, extents: [batches, m, _, k], .. }, columns) =
        (*product, |view: View| view.columns(first.into(), count.into()));
    let rows = |view: View, step: u32| {
        view.transposed().columns((first / step).into(), count.div_ceil(step).into()).transposed()
    };
    let scales =
        b.scales.map(|scales| if b.block_rows == Operand::WHOLE { scales } else { rows(scales, b.block_rows) });
    Product {
        b: ScaledView { data: rows(b.data, 1), scales, ..b },
        epilogue: Epilogue {
            d: columns(epilogue.d),
            c: epilogue.c.map(columns),
            bias: epilogue.bias.map(columns),
            ..epilogue
        },
        extents: [batches, m, count, k],
        ..*product
    }
}
