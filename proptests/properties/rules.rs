//! The combine rules against their formulas in `f64`, in every width from 0 to 67.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tensorhold::ndarray::Array2;
use tensorhold::{AveragingProxy, Combine, Float};

type Row = Vec<f64>;

fn zip(a: &[f64], b: &[f64], f: impl Fn(f64, f64) -> f64) -> Row {
    a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b, |a, b| a * b).iter().sum()
}

fn ada_sum(changes: &[Row]) -> Row {
    let factor = |own: &Row, other: &Row| match dot(own, own) {
        0.0 => 1.0,
        squares => 1.0 - dot(own, other) / (2.0 * squares),
    };
    let merge = |pair: &[Row]| match pair {
        [a, b] => zip(a, b, |x, y| x * factor(a, b) + y * factor(b, a)),
        _ => pair[0].clone(),
    };
    match changes {
        [only] => only.clone(),
        _ => ada_sum(&changes.chunks(2).map(merge).collect::<Vec<_>>()),
    }
}

fn formula<T>(rule: &Combine<T>, row: &Row, copies: &[Row]) -> Row {
    let changes: Vec<_> = copies
        .iter()
        .map(|copy| zip(copy, row, |c, r| c - r))
        .collect();
    let sum = || {
        changes
            .iter()
            .fold(vec![0.0; row.len()], |sum, c| zip(&sum, c, |s, c| s + c))
    };
    match rule {
        Combine::Mean => zip(row, &sum(), |r, sum| r + sum / copies.len() as f64),
        Combine::Sum => zip(row, &sum(), |r, sum| r + sum),
        _ => zip(row, &ada_sum(&changes), |r, change| r + change),
    }
}

/// Collapses `copies` of `row`, with everything multiplied by `scale` on the way in and divided on
/// the way out.
fn collapsed<T: Float>(rule: &Combine<T>, row: &Row, copies: &[Row], scale: f64) -> Row {
    let scaled = |row: &Row| Vec::from_iter(row.iter().map(|x| T::from(x * scale).unwrap()));
    let table = Array2::from_shape_vec((1, row.len()), scaled(row)).unwrap();
    let table = AveragingProxy::new(table).with_rule(rule.clone());
    for (key, copy) in copies.iter().enumerate().rev() {
        let mut writer = table.writer(key as u64).unwrap();
        writer.writeable(0).unwrap().copy_from_slice(&scaled(copy));
        writer.commit().unwrap();
    }
    assert!(table.collapse().unwrap());
    table
        .snapshot()
        .view()
        .iter()
        .map(|x| x.to_f64().unwrap() / scale)
        .collect()
}

/// A row and up to nine copies, some of them unchanged. Every value is exact in `f32`.
fn row_and_copies(width: usize) -> impl Strategy<Value = (Row, Vec<Row>)> {
    let row = || prop::collection::vec((-4096..=4096).prop_map(|x| f64::from(x) / 4096.0), width);
    let copies = prop::collection::vec(prop::option::weighted(0.85, row()), 1..10);
    (row(), copies).prop_map(|(row, copies)| {
        let copies = copies
            .into_iter()
            .map(|copy| copy.unwrap_or(row.clone()))
            .collect();
        (row, copies)
    })
}

/// Scaling by `2^±extreme` is exact, and makes squares overflow or underflow.
fn check<T: Float>(extreme: i32) {
    let tolerance = 64.0 * T::epsilon().to_f64().unwrap();
    for width in 0..=67 {
        let cases = (
            row_and_copies(width),
            prop::sample::select(vec![0, 0, extreme, -extreme]),
        );
        let outcome = TestRunner::new(crate::config(6)).run(&cases, |((row, copies), exponent)| {
            for rule in [Combine::<T>::Mean, Combine::Sum, Combine::AdaSum] {
                let got = collapsed(&rule, &row, &copies, 2_f64.powi(exponent));
                let errors = zip(&got, &formula(&rule, &row, &copies), |a, b| (a - b).abs());
                prop_assert_eq!(errors.len(), width);
                prop_assert!(
                    errors.iter().all(|&e| e <= tolerance),
                    "{rule:?}: {errors:?}"
                );
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("width {width}: {failure}"));
    }
}

#[test]
fn single_precision_follows_the_formulas() {
    check::<f32>(100);
}

#[test]
fn double_precision_follows_the_formulas() {
    check::<f64>(900);
}
