//! Fits the planner's cost model. docs/development.md gives the whole procedure.
//!
//!     tune list GPU < shapes.txt > plans.txt     adds a kernel to each line of `op groups M N K`
//!     tune fit GPU < times.txt                   from such lines with their microseconds, prints new constants
//!     tune judge GPU < times.txt                 compares the planner's choices with the best times

use std::collections::BTreeMap;
use std::error::Error;

use ferrogemm::tuning::{Candidate, Case, constants};

/// Plans that the present model puts further behind its best are not worth timing.
const WORTH_TIMING: f64 = 1.4;
const MOST_PLANS: usize = 80;
const STEPS: i32 = 1200;
/// A step of the fit looks at one shape in this many.
const BATCHES: usize = 23;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Shape {
    case: Case,
    timed: Vec<(Candidate, f64)>,
}

impl Shape {
    fn best(&self) -> Option<&(Candidate, f64)> {
        self.timed.iter().min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Mostly the time lost by following the estimates, smoothed so that it has a gradient, and large losses most;
    /// partly their error, which keeps them sane for plans that were not timed.
    fn loss(&self, values: &[f64]) -> f64 {
        let best = self.best().map_or(f64::INFINITY, |(_, time)| *time);
        let (mut weights, mut regret, mut squares) = (0.0, 0.0, 0.0);
        for (candidate, time) in &self.timed {
            let estimate = self.case.estimate(candidate, values);
            let weight = (best / estimate).powi(60);
            weights += weight;
            let lost = time / best - 1.0;
            regret += weight * (lost + 10.0 * lost * lost);
            squares += ((estimate - time) / (estimate + time) * 2.0).powi(2);
        }
        regret / weights + squares / self.timed.len() as f64
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [command, gpu] = arguments.as_slice() else { return Err("usage: tune list|fit|judge GPU < input".into()) };
    let mut shapes = BTreeMap::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [operation, groups, m, n, k, rest @ ..] = fields.as_slice() else {
            return Err(format!("{line:?} does not start with op groups M N K").into());
        };
        let case = Case::new(gpu, operation, [groups.parse()?, m.parse()?, n.parse()?, k.parse()?])?;
        let shape = shapes.entry(fields[..5].join(" ")).or_insert(Shape { case, timed: Vec::new() });
        if let [kernel, time] = rest {
            shape.timed.push((shape.case.forced(kernel)?, time.parse()?));
        }
    }
    match command.as_str() {
        "list" => list(&shapes),
        "fit" => fit(&shapes),
        "judge" => judge(&shapes)?,
        _ => return Err(format!("{command} is not list, fit or judge").into()),
    }
    Ok(())
}

fn present_values() -> Vec<f64> {
    constants().into_iter().map(|(_, value)| value).collect()
}

fn list(shapes: &BTreeMap<String, Shape>) {
    let values = present_values();
    for (size, Shape { case, .. }) in shapes {
        let mut plans: Vec<_> =
            case.candidates().into_iter().map(|plan| (case.estimate(&plan, &values), plan)).collect();
        plans.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, plan) in plans.iter().take_while(|(estimate, _)| *estimate < WORTH_TIMING * plans[0].0).take(MOST_PLANS)
        {
            println!("{size} {plan}");
        }
    }
}

/// Adam on the constants' logarithms, which keeps them positive, with gradients by finite differences.
fn fit(shapes: &BTreeMap<String, Shape>) {
    let mean_loss = |shapes: &[&Shape], values: &[f64]| {
        shapes.iter().map(|shape| shape.loss(values)).sum::<f64>() / shapes.len().max(1) as f64
    };
    let all: Vec<_> = shapes.values().collect();
    let mut values = present_values();
    let mut moments = vec![(0.0, 0.0); values.len()];
    for step in 1..=STEPS {
        let batch: Vec<_> = all.iter().copied().skip(step as usize % BATCHES).step_by(BATCHES).collect();
        let loss = |values: &[f64]| mean_loss(&batch, values);
        let (start, here) = (values.clone(), loss(&values));
        for (index, (mean, square)) in moments.iter_mut().enumerate() {
            let mut nudged = start.clone();
            nudged[index] *= 1.0001;
            let gradient = (loss(&nudged) - here) * 1e4;
            *mean = 0.9 * *mean + 0.1 * gradient;
            *square = 0.99 * *square + 0.01 * gradient * gradient;
            let direction = *mean / (1.0 - 0.9f64.powi(step)) / ((*square / (1.0 - 0.99f64.powi(step))).sqrt() + 1e-5);
            values[index] *= (-0.03 * direction * f64::from(STEPS - step) / f64::from(STEPS)).exp();
        }
    }
    eprintln!("loss {:.4} -> {:.4}", mean_loss(&all, &present_values()), mean_loss(&all, &values));
    for ((name, _), value) in constants().into_iter().zip(values) {
        println!("{name} = {:?},", format!("{value:.2e}").parse().unwrap_or(value));
    }
}

fn judge(shapes: &BTreeMap<String, Shape>) -> Result<()> {
    let mut ratios = Vec::new();
    for (size, shape) in shapes {
        let chosen = shape.case.chosen()?.to_string();
        match shape.timed.iter().find(|(plan, _)| plan.to_string() == chosen).zip(shape.best()) {
            Some(((_, time), (best, best_time))) => {
                ratios.push(time / best_time);
                println!("{size} {chosen}: {time} us, {:.3} of {best}", time / best_time);
            }
            None => println!("{size} {chosen}: not timed"),
        }
    }
    let (mean, worst) = (ratios.iter().sum::<f64>() / ratios.len() as f64, ratios.iter().copied().fold(0.0, f64::max));
    println!("{} of {} shapes: mean {mean:.3}, worst {worst:.3}", ratios.len(), shapes.len());
    Ok(())
}
