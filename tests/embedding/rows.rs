//! Initial rows, widths and half precision.

use tensorhold::embedding::{DType, EmbeddingStore, Init, Optimizer, TableConfig};
use tensorhold::half::{bf16, f16};
use tensorhold::ndarray::{Array2, Axis, array, s};

use crate::support::*;

fn initial_rows(seed: u64, name: &str, init: Init, ids: &[u64]) -> Array2<f32> {
    let store = EmbeddingStore::new(seed);
    let table = store
        .add_table(name, TableConfig::new(25).init(init))
        .unwrap();
    store.writer(0).lookup(&table, ids).unwrap()
}

#[test]
fn an_initial_row_follows_the_seed_the_name_and_the_id_alone() {
    let init = Init::Uniform(-1.0, 1.0);
    let (store, _) = store_with(counters(3));
    store.step().unwrap();
    let late = store
        .add_table("users", TableConfig::new(25).init(init))
        .unwrap();
    let expected = initial_rows(1, "users", init, &[0]);
    assert_eq!(
        store.writer(9).lookup(&late, &[5, 0]).unwrap().row(1),
        expected.row(0)
    );
    assert_eq!(
        store.snapshot().lookup(&late, &[0]).unwrap(),
        Array2::<f32>::zeros((1, 25))
    );
    assert_eq!(store.snapshot().len(&late), 0);

    push(&store, &late, &[0], 0.0);
    store.step().unwrap();
    assert_eq!(store.snapshot().lookup(&late, &[0]).unwrap(), expected);
    for (seed, name, id) in [(2, "users", 0), (1, "user", 0), (1, "users", 1)] {
        let other = initial_rows(seed, name, init, &[id]);
        assert!(other.iter().zip(&expected).all(|(a, b)| a != b));
    }
}

#[test]
fn initial_rows_have_their_distribution_and_independent_columns() {
    let ids = Vec::from_iter(0..8000);
    for (init, mean, variance, fourth) in [
        (Init::Uniform(1.0, 4.0), 2.5, 0.75, 1.8),
        (Init::Normal(-1.0, 2.0), -1.0, 4.0, 3.0),
    ] {
        let rows =
            (initial_rows(1, "items", init, &ids).mapv(f64::from) - mean) / f64::sqrt(variance);
        assert!(
            rows.mean_axis(Axis(0))
                .unwrap()
                .iter()
                .all(|mean| mean.abs() < 0.05)
        );
        assert!((rows.powi(4).mean().unwrap() - fourth).abs() < 0.1);
        let covariance = rows.t().dot(&rows) / 8000.0 - Array2::<f64>::eye(25);
        assert!(covariance.iter().all(|error| error.abs() < 0.07));
        let between_ids = (&rows.slice(s![1.., ..]) * &rows.slice(s![..-1, ..]))
            .mean()
            .unwrap();
        assert!(between_ids.abs() < 0.01);
    }
}

#[test]
fn each_column_of_any_width_learns_as_a_table_of_one_column_does() {
    let ids = [3, 9, 3, u64::MAX, 3];
    for optimizer in [
        Optimizer::sgd(0.1).weight_decay(0.1),
        Optimizer::adagrad(0.1),
        Optimizer::adam(0.1),
    ] {
        let train = |gradients: Array2<f32>| {
            let (store, table) = store_with(counters(gradients.ncols()).optimizer(optimizer));
            for step in 1..3 {
                for key in 0..2 {
                    let mut writer = store.writer(key);
                    writer
                        .push(&table, &ids, (&gradients / (step + key) as f32).view())
                        .unwrap();
                    writer.commit().unwrap();
                }
                store.step().unwrap();
            }
            store.snapshot().export(&table).unwrap().1
        };
        let gradients = random_rows(1, ids.len(), 259);
        let columns = [0, 1, 7, 16, 31, 63, 64, 127, 200, 258]
            .map(|column| (column, train(gradients.select(Axis(1), &[column]))));
        for dim in [2, 8, 17, 32, 48, 64, 100, 128, 259] {
            let rows = train(gradients.slice(s![.., ..dim]).to_owned());
            for (column, alone) in columns.iter().filter(|(column, _)| *column < dim) {
                assert_eq!(
                    rows.column(*column),
                    alone.column(0),
                    "{optimizer:?}, {dim}"
                );
            }
        }
    }
}

#[test]
fn rowwise_adagrad_and_the_limit_on_the_norm_see_the_whole_row() {
    for dim in [1, 5, 16, 37, 64, 128] {
        let gradient = random_rows(2, 1, dim) * 10.0 + 1.0;
        let norm = gradient.powi(2).sum().sqrt();
        let cases = [
            (
                Optimizer::rowwise_adagrad(0.5),
                -0.5 * (dim as f32).sqrt() / norm,
            ),
            (Optimizer::sgd(1.0).max_gradient_norm(0.25), -0.25 / norm),
        ];
        for (optimizer, factor) in cases {
            let (store, table) = store_with(counters(dim).optimizer(optimizer));
            let mut writer = store.writer(0);
            writer.push(&table, &[1], gradient.view()).unwrap();
            writer.commit().unwrap();
            store.step().unwrap();
            let error = store.snapshot().lookup(&table, &[1]).unwrap() - &gradient * factor;
            assert!(
                error.iter().all(|error| error.abs() < 1e-6),
                "{optimizer:?}, {dim}"
            );
        }
    }
}

#[test]
fn updates_too_small_for_half_precision_still_add_up() {
    let ids = Vec::from_iter(0..40);
    // The gaps above 1 are 2⁻¹⁰ and 2⁻⁷, and that between the smallest numbers of f16 is 2⁻²⁴.
    for (dtype, start, gap) in [
        (DType::F16, 1.0, 0.5_f32.powi(10)),
        (DType::BF16, 1.0, 0.5_f32.powi(7)),
        (DType::F16, 0.0, 0.5_f32.powi(24)),
    ] {
        let (store, table) =
            store_with(counters(25).dtype(dtype).init(Init::Uniform(start, start)));
        for _ in 0..50 {
            push(&store, &table, &ids, -gap / 8.0);
            store.step().unwrap();
        }
        let gaps = (store.snapshot().lookup(&table, &ids).unwrap() - start) / gap;
        assert!(gaps.iter().all(|gaps| gaps.fract() == 0.0));
        // Binomial, if each step, id and column rounds by itself.
        assert!((gaps.mean().unwrap() - 50.0 / 8.0).abs() < 0.25);
        for axis in [0, 1].map(Axis) {
            assert!((gaps.var_axis(axis, 1.0).mean().unwrap() - 50.0 * 7.0 / 64.0).abs() < 1.0);
        }
    }
}

#[test]
fn assigned_and_initial_rows_round_to_the_nearest_half() {
    let values = array![[0.1, -1e-6, 3.3]];
    let rounded = [
        (DType::F16, values.mapv(|v| f16::from_f32(v).to_f32())),
        (DType::BF16, values.mapv(|v| bf16::from_f32(v).to_f32())),
    ];
    for (dtype, expected) in rounded {
        let (store, table) = store_with(TableConfig::new(3).dtype(dtype));
        let mut writer = store.writer(0);
        let initial = writer.lookup(&table, &[2]).unwrap();
        writer.assign(&table, &[1], values.view()).unwrap();
        writer
            .push(&table, &[2], Array2::zeros((1, 3)).view())
            .unwrap();
        writer.commit().unwrap();
        store.step().unwrap();
        let [assigned, created] = [1, 2].map(|id| store.snapshot().lookup(&table, &[id]).unwrap());
        assert_eq!((assigned, created), (expected, initial));
    }
}
