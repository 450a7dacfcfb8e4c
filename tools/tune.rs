//! Fits the planner's cost model. docs/development.md gives the whole procedure.
//!
//!     tune list < shapes.txt > plans.txt     adds a kernel to each line of `GPU op groups M N K`
//!     tune fit [CONSTANT...] < times.txt     from such lines with their microseconds, prints new constants
//!     tune judge < times.txt                 compares the planner's choices with the best times

use std::collections::BTreeMap;
use std::error::Error;
use std::rc::Rc;

use ferrogemm::tuning::{Candidate, Card, Case};

/// Short bursts do not show these, so a fit takes them only where they are named, and otherwise leaves them out.
const OF_LONG_RUNS: [(&str, Option<f64>); 2] = [("group_power_per_mb", Some(0.0)), ("odd_cluster_factor", None)];
/// Where a constant of 0 starts, since the fit works on logarithms.
const LEAST_VALUE: f64 = 1e-4;
/// Plans that the present model puts further behind its best are not worth timing.
const WORTH_TIMING: f64 = 1.4;
const MOST_PLANS: usize = 40;
const STEPS: i32 = 1200;
/// A step of the fit looks at one shape in this many.
const BATCHES: usize = 7;
/// What it costs to move a constant by a factor of e. Those that the times say little about then stay where they are.
const INERTIA: f64 = 5e-4;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Shape {
    card: Rc<Card>,
    case: Case,
    timed: Vec<Timed>,
}

struct Timed {
    plan: Candidate,
    time: f64,
    /// The file of its cost model.
    model: &'static str,
}

impl Shape {
    fn best(&self) -> Option<&Timed> {
        self.timed.iter().min_by(|a, b| a.time.total_cmp(&b.time))
    }

    /// Mostly the time lost by following the estimates, smoothed so that it has a gradient, and large losses most;
    /// partly their error, which keeps them sane for plans that were not timed. The values are for one cost model.
    fn loss(&self, file: &str, values: &[f64]) -> f64 {
        let best = self.best().map_or(f64::INFINITY, |best| best.time);
        let (mut weights, mut regret, mut squares) = (0.0, 0.0, 0.0);
        for Timed { plan, time, model } in &self.timed {
            let estimate = self.card.estimate(&self.case, plan, (*model == file).then_some(values));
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
    let [command, named @ ..] = arguments.as_slice() else {
        return Err("usage: tune list|fit|judge < input".into());
    };
    let (mut cards, mut shapes) = (BTreeMap::new(), BTreeMap::new());
    for line in std::io::stdin().lines() {
        let line = line?;
        let fields: Vec<&str> = line.split_whitespace().collect();
        let [gpu, operation, groups, m, n, k, rest @ ..] = fields.as_slice() else {
            return Err(format!("{line:?} does not start with GPU op groups M N K").into());
        };
        if !cards.contains_key(*gpu) {
            cards.insert(gpu.to_string(), Rc::new(Card::new(gpu)?));
        }
        let card = &cards[*gpu];
        let case = card.case(operation, [groups.parse()?, m.parse()?, n.parse()?, k.parse()?])?;
        let shape =
            shapes.entry(fields[..6].join(" ")).or_insert(Shape { card: card.clone(), case, timed: Vec::new() });
        if let [kernel, time] = rest {
            let plan = card.choose(&shape.case, Some(kernel))?;
            shape.timed.push(Timed { model: plan.cost_model(&shape.case).0, plan, time: time.parse()? });
        }
    }
    match command.as_str() {
        "list" => list(&shapes),
        "fit" => fit(&shapes, named)?,
        "judge" => judge(&shapes)?,
        _ => return Err(format!("{command} is not list, fit or judge").into()),
    }
    Ok(())
}

fn list(shapes: &BTreeMap<String, Shape>) {
    for (size, Shape { card, case, .. }) in shapes {
        let estimated = |plan: Candidate| (card.estimate(case, &plan, None), plan);
        let mut plans: Vec<_> = card.candidates(case).into_iter().map(estimated).collect();
        plans.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (_, plan) in plans.iter().take_while(|(estimate, _)| *estimate < WORTH_TIMING * plans[0].0).take(MOST_PLANS)
        {
            println!("{size} {plan}");
        }
    }
}

/// Each cost model is fitted to the shapes whose plans it estimates.
fn fit(shapes: &BTreeMap<String, Shape>, named: &[String]) -> Result<()> {
    let mut by_model = BTreeMap::new();
    for (size, shape) in shapes {
        shape.best().ok_or(format!("{size} has no times"))?;
        let plans: BTreeMap<_, _> = shape.timed.iter().map(|timed| (timed.model, &timed.plan)).collect();
        for (file, plan) in plans {
            by_model.entry(file).or_insert((plan.cost_model(&shape.case).1, Vec::new())).1.push(shape);
        }
    }
    let is_known =
        |name: &&String| by_model.values().flat_map(|(constants, _)| constants).any(|(known, _)| known == name);
    if let Some(name) = named.iter().find(|name| !is_known(name)) {
        return Err(format!("{name} is no constant of these plans' cost models").into());
    }
    for (file, (constants, shapes)) in by_model {
        let of_long_runs = |name| OF_LONG_RUNS.iter().find(|each| each.0 == name).filter(|_| named.is_empty());
        let is_free =
            |name| of_long_runs(name).is_none() && (named.is_empty() || named.iter().any(|each| each == name));
        let free: Vec<_> = (0..constants.len()).filter(|&index| is_free(constants[index].0)).collect();
        let start = constants.iter().map(|&(name, value)| of_long_runs(name).and_then(|each| each.1).unwrap_or(value));
        println!("// src/arch/{file}");
        let values = descend(file, &shapes, start.collect(), &free);
        for index in free {
            println!("{} = {:?},", constants[index].0, format!("{:.2e}", values[index]).parse::<f64>()?);
        }
    }
    Ok(())
}

/// Adam on the logarithms of the free values, which keeps them positive, with gradients by finite differences.
fn descend(file: &str, shapes: &[&Shape], mut values: Vec<f64>, free: &[usize]) -> Vec<f64> {
    let mean_loss = |shapes: &[&Shape], values: &[f64]| {
        shapes.iter().map(|shape| shape.loss(file, values)).sum::<f64>() / shapes.len() as f64
    };
    let (before, batches) = (mean_loss(shapes, &values), BATCHES.min(shapes.len()));
    free.iter().for_each(|&index| values[index] = values[index].max(LEAST_VALUE));
    let (first, mut moments) = (values.clone(), vec![(0.0, 0.0); free.len()]);
    for step in 1..=STEPS {
        let batch: Vec<_> = shapes.iter().copied().skip(step as usize % batches).step_by(batches).collect();
        let (start, here) = (values.clone(), mean_loss(&batch, &values));
        for (&index, (mean, square)) in free.iter().zip(&mut moments) {
            let mut nudged = start.clone();
            nudged[index] *= 1.0001;
            let gradient =
                (mean_loss(&batch, &nudged) - here) * 1e4 + 2.0 * INERTIA * (start[index] / first[index]).ln();
            *mean = 0.9 * *mean + 0.1 * gradient;
            *square = 0.99 * *square + 0.01 * gradient * gradient;
            let direction = *mean / (1.0 - 0.9f64.powi(step)) / ((*square / (1.0 - 0.99f64.powi(step))).sqrt() + 1e-5);
            values[index] *= (-0.03 * direction * f64::from(STEPS - step) / f64::from(STEPS)).exp();
        }
    }
    eprintln!("loss {before:.4} -> {:.4}", mean_loss(shapes, &values));
    values
}

fn judge(shapes: &BTreeMap<String, Shape>) -> Result<()> {
    let mut ratios = Vec::new();
    for (size, shape) in shapes {
        let chosen = shape.card.choose(&shape.case, None)?.to_string();
        match shape.timed.iter().find(|timed| timed.plan.to_string() == chosen).zip(shape.best()) {
            Some((Timed { time, .. }, Timed { plan: best, time: best_time, .. })) => {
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
