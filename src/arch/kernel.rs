//! What the planner asks of a product's kernel. An architecture implements it, and is listed in planner.rs.

use std::fmt::Display;

use super::forced::Settings;
use super::launch::Launch;
use super::plan::Plan;
use super::request::Request;
use crate::spec::program::Tile;
use crate::steps::product::Product;
use crate::steps::shape::{Obstacle, Shape};
use crate::types::{Gpu, Path};

pub(crate) enum Refusal {
    /// It fuses something else.
    Job,
    Obstacle(Obstacle),
    Options,
}

/// It displays as its name.
pub(crate) trait ProductKernel: Display + Sync {
    fn tile(&self) -> Tile;
    /// The only path that it runs on, unless it is portable.
    fn tuned_for(&self) -> Option<Path>;
    fn is_gated(&self) -> bool;
    /// What keeps every kernel of its architecture from a product in its format.
    fn obstacle(&self, shape: &Shape) -> Option<Obstacle> {
        shape.obstacle
    }
    /// Of a product in its format.
    fn refusal(&self, request: &Request) -> Option<Refusal>;
    /// Whether the planner weighs it without being forced to.
    fn is_worth_trying(&self, shape: &Shape) -> bool;
    fn for_each_plan(&self, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan));
    /// In microseconds, in a chain of dependent launches. `constants` stand in for those of `cost_model`.
    fn estimate(&self, plan: &Plan, request: &Request, gpu: &Gpu, constants: Option<&[f64]>) -> f64;
    /// The file that has the model's constants, and those with their names.
    #[cfg(feature = "tuning")]
    fn cost_model(&self, shape: &Shape) -> (&'static str, Vec<(&'static str, f64)>);
    fn launch(&self, plan: &Plan, request: &Request, product: &Product) -> Launch;
    /// What is particular to it, if anything.
    fn remark(&self, plan: &Plan, shape: &Shape) -> Option<String>;
}
