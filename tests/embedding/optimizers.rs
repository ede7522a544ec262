//! The optimisers against their published formulas, in `f64`.

use tensorhold::embedding::Optimizer;
use tensorhold::ndarray::{Array2, array};

use crate::common::message;
use crate::support::*;

const STEPS: u64 = 200;
const DIM: usize = 37;

/// Trains one row from `start`, beside a `rule` that gets a weight's gradient, the step, and the weight with two numbers of state.
fn compare(
    optimizer: Optimizer,
    start: f32,
    rule: impl Fn(f64, i32, &mut [f64; 3]),
) -> Array2<f32> {
    let (store, table) = store_with(counters(DIM).optimizer(optimizer));
    let (mut writer, mut expected) = (store.writer(0), [[f64::from(start), 0.0, 0.0]; DIM]);
    writer
        .assign(&table, &[7, 8], Array2::from_elem((2, DIM), start).view())
        .unwrap();
    writer.commit().unwrap();
    for step in 1..=STEPS {
        let (mut writer, gradients) = (store.writer(0), random_rows(step, 1, DIM));
        writer.push(&table, &[7], gradients.view()).unwrap();
        writer.commit().and_then(|()| store.step()).unwrap();
        let row = store.snapshot().lookup(&table, &[7]).unwrap();
        for ((&gradient, expected), &weight) in gradients.iter().zip(&mut expected).zip(&row) {
            rule(gradient.into(), step as i32, expected);
            assert!(
                (f64::from(weight) - expected[0]).abs() < 1e-5,
                "{optimizer:?} in step {step}: {weight} for {expected:?}"
            );
        }
    }
    let rows = store.snapshot().lookup(&table, &[7, 8]).unwrap();
    assert!(
        rows.row(1).iter().all(|&weight| weight == start),
        "a row with no gradient has changed"
    );
    rows
}

#[test]
fn momentum_follows_its_formula() {
    for is_nesterov in [false, true] {
        let optimizer = Optimizer::sgd(0.01)
            .momentum(0.9)
            .nesterov(is_nesterov)
            .weight_decay(0.1);
        compare(optimizer, 0.5, |g, _, [w, b, _]| {
            let g = g + 0.1 * *w;
            *b = 0.9 * *b + g;
            *w -= 0.01 * if is_nesterov { g + 0.9 * *b } else { *b };
        });
    }
}

#[test]
fn adamw_and_dense_adam_follow_their_formulas() {
    let adam = Optimizer::adam(0.01).dense_epsilon(true);
    for (optimizer, coupled, decoupled) in [(Optimizer::adamw(0.01), 0.0, 0.2), (adam, 0.2, 0.0)] {
        compare(
            optimizer.weight_decay(0.2).epsilon(0.05),
            0.5,
            |g, step, [w, m, v]| {
                let g = g + coupled * *w;
                (*m, *v) = (0.9 * *m + 0.1 * g, 0.999 * *v + 0.001 * g * g);
                let (mean, square) = (
                    *m / (1.0 - 0.9_f64.powi(step)),
                    *v / (1.0 - 0.999_f64.powi(step)),
                );
                *w -= 0.01 * (decoupled * *w + mean / (square.sqrt() + 0.05));
            },
        );
    }
}

#[test]
fn ftrl_is_the_papers_algorithm_and_makes_weights_zero() {
    for (alpha, beta, l1, l2) in [(0.1, 1.0, 2.0, 0.5), (0.5, 0.0, 0.0, 0.0)] {
        let rows = compare(
            Optimizer::ftrl(alpha).beta(beta).l1(l1).l2(l2),
            0.0,
            |g, _, [w, z, n]| {
                *z += g - ((*n + g * g).sqrt() - n.sqrt()) / alpha * *w;
                *n += g * g;
                *w = if z.abs() <= l1 {
                    0.0
                } else {
                    -(*z - l1 * z.signum()) / ((beta + n.sqrt()) / alpha + l2)
                };
            },
        );
        let zeros = rows.row(0).iter().filter(|&&weight| weight == 0.0).count();
        assert!(
            if l1 > 0.0 {
                (5..DIM - 5).contains(&zeros)
            } else {
                zeros == 0
            },
            "{zeros}"
        );
    }
}

#[test]
fn ftrl_goes_on_from_the_weights_that_a_row_has() {
    for (optimizer, gradient) in [
        (Optimizer::ftrl(0.1).beta(0), 0.0),
        (Optimizer::ftrl(0), 3.0),
    ] {
        let (store, table) = store_with(counters(3).optimizer(optimizer.l1(1)));
        let (mut writer, start) = (store.writer(0), array![[0.5, 0.0, -2.0]]);
        writer.assign(&table, &[1], start.view()).unwrap();
        writer.commit().unwrap();
        push(&store, &table, &[1], gradient);
        store.step().unwrap();
        assert_eq!(store.snapshot().lookup(&table, &[1]).unwrap(), start);
    }
}

#[test]
fn a_setting_of_another_method_is_refused() {
    let (store, _) = store_with(counters(1));
    for (optimizer, reason) in [
        (Optimizer::adam(0.1).momentum(0.9), "Adam has no `momentum`"),
        (Optimizer::sgd(0.1).nesterov(true), "needs a `momentum`"),
        (Optimizer::adamw(0.1).l1(1), "AdamW has no `l1`"),
        (Optimizer::ftrl(0.1).epsilon(1), "Ftrl has no `epsilon`"),
        (Optimizer::ftrl(0.1).l2(-1), "L2 penalty"),
    ] {
        let said = message(store.add_table("other", counters(1).optimizer(optimizer)));
        assert!(said.contains(reason), "{said}");
    }
}
