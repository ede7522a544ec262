//! Matrix factorisation with row-wise Adagrad: tables of different widths and rules, users who
//! arrive during training, a thread that serves meanwhile, and a resume that ends on the same bits.

#![forbid(unsafe_code)]

use std::{array, thread};

use fastrand::Rng;
use tensorhold::ndarray::{Array2, arr0};
use tensorhold::{AveragingProxy, Combine, ConcurrentHolder, Holder, Result, Round, Writer};
use tensorhold::{Snapshot, TableSnapshot, Tensor, checkpoint};

/// A user has this many factors. An item has those and a bias.
const RANK: usize = 4;
const ITEMS: usize = 30;
const STEPS: u64 = 80;
/// Each table's name and rule. Adagrad's sums of squares must count every worker's gradients.
const TABLES: [(&str, Combine); 4] = [
    ("users", Combine::AdaSum),
    ("items", Combine::AdaSum),
    ("users.squares", Combine::Sum),
    ("items.squares", Combine::Sum),
];

/// Ten users arrive after every tenth step, until there are 60.
fn users_at(step: u64) -> usize {
    20 + 10 * (step as usize / 10).min(4)
}

fn random_rows(seed: u64, rows: usize, width: usize) -> Array2<f32> {
    let mut random = Rng::with_seed(seed);
    Array2::from_shape_simple_fn((rows, width), || 0.4 * (random.f32() - 0.5))
}

fn predict(user: &[f32], item: &[f32]) -> f32 {
    item[RANK] + (0..RANK).map(|k| user[k] * item[k]).sum::<f32>()
}

/// The true rating, from hidden factors.
fn rating(user: usize, item: usize) -> f32 {
    let hidden = |seed: usize| {
        let mut random = Rng::with_seed(seed as u64);
        [(); RANK + 1].map(|()| 2.0 * random.f32() - 1.0)
    };
    predict(&hidden(2 * user), &hidden(2 * item + 1))
}

fn is_held_out(user: usize, item: usize) -> bool {
    (user + item).is_multiple_of(7)
}

fn adagrad(row: &mut [f32], squares: &mut [f32], gradient: &[f32]) {
    squares[0] += gradient.iter().map(|g| g * g).sum::<f32>() / gradient.len() as f32;
    let rate = 0.3 / (squares[0] + 0.1).sqrt();
    (row.iter_mut().zip(gradient)).for_each(|(value, gradient)| *value -= rate * gradient);
}

/// One worker's part of a step.
fn learn(mut random: Rng, writers: &mut [Writer<'_>; 4]) -> Result<()> {
    let [users, items, user_squares, item_squares] = writers;
    for _ in 0..64 {
        let (u, i) = (random.usize(..users.nrows()), random.usize(..ITEMS));
        if !is_held_out(u, i) {
            let (user, item) = (users.writeable(u)?, items.writeable(i)?);
            let error = predict(user, item) - rating(u, i);
            let by_user: [f32; RANK] = array::from_fn(|k| error * item[k]);
            let by_item: [f32; RANK + 1] = array::from_fn(|k| error * user.get(k).unwrap_or(&1.0));
            adagrad(user, user_squares.writeable(u)?, &by_user);
            adagrad(item, item_squares.writeable(i)?, &by_item);
        }
    }
    Ok(())
}

/// The tables and the number of steps that made them, which is all that a resume needs.
fn model(steps: u64, tables: [Tensor; 4]) -> impl Iterator<Item = (&'static str, Tensor)> {
    let names = TABLES.into_iter().map(|(name, _)| name);
    names.zip(tables).chain([("steps", arr0(steps).into())])
}

fn new_model() -> ConcurrentHolder {
    let (users, items) = (
        random_rows(0, users_at(0), RANK),
        random_rows(1, ITEMS, RANK + 1),
    );
    let squares = [users_at(0), ITEMS].map(|rows| Array2::zeros((rows, 1)));
    let [user_squares, item_squares] = squares;
    model(
        0,
        [users, items, user_squares, item_squares].map(Tensor::from),
    )
    .collect()
}

fn rows_of(model: &Snapshot, name: &str) -> Result<TableSnapshot> {
    model.get(name)?.clone().try_into()
}

/// Trains the model in `served` up to step `last`, and publishes it after each step.
fn train(served: &ConcurrentHolder, last: u64, threads: usize) -> Result<()> {
    let start = served.snapshot();
    let table =
        |(name, rule)| rows_of(&start, name).map(|rows| AveragingProxy::from(rows).with_rule(rule));
    let [users, items, user_squares, item_squares] = TABLES.map(table);
    let tables = [users?, items?, user_squares?, item_squares?];
    let first = start.get("steps")?.view::<u64>()?[[]] + 1;
    drop(start); // A version that is held keeps its table from reusing that buffer.

    let round = Round::new(4)?.with_threads(threads)?;
    for step in first..=last {
        let [users, _, user_squares, _] = &tables;
        let arrivals = users_at(step) - users.nrows();
        users.grow(random_rows(1 + step, arrivals, RANK).view())?;
        user_squares.grow(Array2::zeros((arrivals, 1)).view())?;

        // Seeded by step and worker, so that there is no generator to save.
        let random = |worker| Rng::with_seed(step << 32 | worker as u64);
        let outcome = round.run(tables.each_ref(), |worker, writers| {
            learn(random(worker), writers)
        })?;
        served.set_all(model(step, outcome.snapshots.map(Tensor::from)))?;
    }
    Ok(())
}

/// The root mean square error on the held-out ratings.
fn error_of(model: &Snapshot) -> Result<f32> {
    let (users, items) = (rows_of(model, "users")?, rows_of(model, "items")?);
    let pairs = (0..users.nrows()).flat_map(|u| (0..ITEMS).map(move |i| (u, i)));
    let mut squares = Vec::new();
    for (u, i) in pairs.filter(|&(u, i)| is_held_out(u, i)) {
        squares.push((predict(users.row(u)?, items.row(i)?) - rating(u, i)).powi(2));
    }
    Ok((squares.iter().sum::<f32>() / squares.len() as f32).sqrt())
}

fn main() -> anyhow::Result<()> {
    let (served, mut errors) = (new_model(), Vec::new());
    let mut reader = served.reader();
    errors.push(error_of(reader.current())?);
    thread::scope(|scope| {
        let trainer = scope.spawn(|| train(&served, STEPS, 2));
        while !trainer.is_finished() {
            errors.push(error_of(reader.current())?); // Both tables are of one step.
        }
        trainer.join().expect("training does not panic")
    })?;
    let (before, after) = (errors[0], error_of(reader.current())?);
    println!(
        "The error fell from {before:.3} to {after:.3}, over {} answers.",
        errors.len()
    );
    anyhow::ensure!(after < before / 10.0, "the model has not learnt");

    let (stopped, folder) = (new_model(), tempfile::tempdir()?);
    let path = folder.path().join("model.safetensors");
    train(&stopped, 25, 1)?;
    checkpoint::save(&stopped.snapshot(), &path)?;
    let resumed = ConcurrentHolder::from(checkpoint::load(&path)?);
    train(&resumed, STEPS, 3)?;
    anyhow::ensure!(
        resumed.snapshot() == served.snapshot(),
        "the resumed run differs"
    );
    println!("A run that was stopped and resumed, on other threads, ended with the same model.");
    Ok(())
}

#[test]
fn it_learns_and_resumes() -> anyhow::Result<()> {
    main()
}
