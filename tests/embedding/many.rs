//! `pool_many` and `push_many`, against a call for each feature.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rayon::ThreadPoolBuilder;
use tensorhold::Result;
use tensorhold::embedding::{
    Bags, DType, EmbeddingStore, Init, Optimizer, Table, TableConfig, Threads,
};
use tensorhold::ndarray::{Array2, Axis, ShapeBuilder, array, concatenate, s};

use crate::common::message;
use crate::support::*;

/// The tables of four features, of which the first and the last share one. Their widths add up to [`WIDTH`].
fn four_features() -> (EmbeddingStore, [Table; 4]) {
    let rowwise = TableConfig::new(16).optimizer(Optimizer::rowwise_adagrad(0.1));
    let (store, items) = store_with(rowwise);
    let users = TableConfig::new(3).dtype(DType::BF16).admit_after(2);
    let wide = TableConfig::new(200).optimizer(Optimizer::adam(0.1));
    let [users, wide] = [("users", users), ("wide", wide)]
        .map(|(name, config)| store.add_table(name, config).unwrap());
    (store, [items.clone(), users, wide, items])
}

const WIDTH: usize = 235;

fn bits(rows: &Array2<f32>) -> Array2<u32> {
    rows.mapv(f32::to_bits)
}

/// The bits of all that two steps read, and the digests of the tables after them.
fn train(batch: usize, at_once: bool) -> Result<(Vec<Array2<u32>>, [u64; 4])> {
    let ((store, tables), mut read) = (four_features(), Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for step in 0..2 {
        let ids =
            [1, 3, 8, 2].map(|each| Vec::from_iter((0..each * batch).map(|_| random.u64(..90))));
        let offsets = ids.each_ref().map(|ids| {
            let mut offsets = Vec::from_iter((0..batch).map(|_| random.usize(..=ids.len())));
            offsets[0] = 0;
            offsets.sort_unstable();
            offsets
        });
        let weights = Vec::from_iter(ids[2].iter().map(|_| random.f32()));
        let bags = [
            Bags::singletons(&ids[0]),
            Bags::new(&ids[1], &offsets[1])?.mean(),
            Bags::new(&ids[2], &offsets[2])?.weighted(&weights)?,
            Bags::new(&ids[3], &offsets[3])?,
        ];
        let features = Vec::from_iter(tables.iter().zip(&bags));
        let (mut writer, snapshot) = (store.writer(0), store.snapshot());
        let gradients = random_rows(step, batch, WIDTH);
        if at_once {
            read.extend([writer.pool_many(&features)?, snapshot.pool_many(&features)?]);
            writer.push_many(&features, gradients.view())?;
        } else {
            let (mut pooled, mut rest) = ([Vec::new(), Vec::new()], gradients.view());
            for (table, bags) in features {
                pooled[0].push(writer.pool(table, bags)?);
                pooled[1].push(snapshot.pool(table, bags)?);
                let ours;
                (ours, rest) = rest.split_at(Axis(1), table.dim());
                writer.push_pooled(table, bags, ours)?;
            }
            read.extend(pooled.map(|blocks| {
                concatenate(
                    Axis(1),
                    &Vec::from_iter(blocks.iter().map(|block| block.view())),
                )
                .unwrap()
            }));
        }
        writer.commit()?;
        store.step()?;
    }
    let digests = tables.each_ref().map(|table| digest(&store, table));
    Ok((read.iter().map(bits).collect(), digests))
}

#[test]
fn one_call_has_the_bits_of_separate_ones_on_any_number_of_threads() {
    // The last is large enough for the pool, which then cuts the wide feature into parts.
    for batch in [1, 7, 300] {
        let expected = train(batch, false).unwrap();
        for threads in [1, 2, 5] {
            let pool = ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap();
            let outcome = pool.install(|| train(batch, true)).unwrap();
            assert!(outcome == expected, "{batch} bags on {threads} threads");
        }
    }
}

#[test]
fn arrays_may_have_any_layout() -> Result<()> {
    let (bags, gradients) = (
        Bags::new(&[1, 2, 1, 3], &[0, 1, 1])?,
        random_rows(1, 3, WIDTH),
    );
    let layouts = || {
        [
            Array2::zeros((3, WIDTH)),
            Array2::zeros((3, WIDTH).f()),
            Array2::zeros((6, WIDTH + 5)).slice_move(s![..;2, 5..]),
            Array2::zeros((3, 2 * WIDTH)).slice_move(s![.., ..;2]),
            Array2::zeros((3, WIDTH)).slice_move(s![..;-1, ..]),
            Array2::zeros((3, WIDTH)).slice_move(s![.., ..;-1]),
        ]
    };
    let mut first = None;
    for mut array in layouts() {
        let (store, tables) = four_features();
        let (mut writer, features) = (
            store.writer(0),
            tables.each_ref().map(|table| (table, &bags)),
        );
        writer.pool_many_into(&features, array.view_mut())?;
        assert_eq!(array, writer.pool_many(&features)?);
        array.assign(&gradients);
        writer.push_many(&features, array.view())?;
        writer.commit()?;
        store.step()?;
        store
            .snapshot()
            .pool_many_into(&features, array.view_mut())?;
        assert_eq!(array, store.snapshot().pool_many(&features)?);
        assert_eq!(*first.get_or_insert(bits(&array)), bits(&array));
    }
    Ok(())
}

#[test]
fn a_refused_call_pushes_to_no_table() -> Result<()> {
    let ((store, items), (_, foreign)) = (store_with(counters(1)), store_with(counters(1)));
    let users = store.add_table("users", counters(1))?;
    let (one, two) = (Bags::singletons(&[7]), Bags::singletons(&[8, 9]));
    let (mut writer, good) = (store.writer(3), array![[-1.0, -2.0]]);
    let features = [(&items, &one), (&users, &one)];
    writer.push_many(&features, good.view())?;

    for (features, expected) in [
        (&[][..], "invalid features: there are none"),
        (
            &[(&items, &one), (&users, &two)],
            "invalid features: feature 1 (`users`) has 2 bags, and feature 0 (`items`) has 1",
        ),
        (
            &[(&items, &one), (&foreign, &one)],
            "invalid table: `items` belongs to another store",
        ),
    ] {
        let messages = [
            message(store.snapshot().pool_many(features)),
            message(writer.pool_many(features)),
            message(writer.push_many(features, good.view())),
        ];
        assert_eq!(messages, [expected; 3]);
    }
    assert_eq!(
        message(writer.push_many(&features, good.t())),
        "invalid gradients: expected the shape (1, 2), got (2, 1)"
    );
    assert_eq!(
        message(writer.pool_many_into(&features, Array2::zeros((1, 3)).view_mut())),
        "invalid output: expected the shape (1, 2), got (1, 3)"
    );
    writer.pool_many(&features)?;
    let said = message(writer.push_many(&features, array![[-4.0, f32::NAN]].view()));
    assert!(
        said.starts_with("the gradient of id 7 in table `users` from key 3"),
        "{said}"
    );

    writer.push_many(&features, good.view())?;
    writer.commit()?;
    store.step()?;
    assert_eq!(store.snapshot().pool_many(&features)?, array![[2.0, 4.0]]);
    Ok(())
}

#[test]
fn a_commit_adds_its_gradients_in_order_even_after_a_push_that_panicked() -> Result<()> {
    struct Panicking;
    impl Threads for Panicking {
        fn count(&self) -> usize {
            panic!("no threads")
        }
        fn run(&self, _: &(dyn Fn() + Sync)) {}
    }
    let store = EmbeddingStore::new(1).with_threads(Panicking);
    let config = TableConfig::new(1)
        .init(Init::Zeros)
        .optimizer(Optimizer::sgd(1.0));
    let (table, mut writer) = (store.add_table("items", config)?, store.writer(0));
    writer.push(&table, &[7], array![[1e8]].view())?;
    let (ids, gradients) = (vec![7; 20_000], Array2::zeros((20_000, 1)));
    let large = || writer.push_many(&[(&table, &Bags::singletons(&ids))], gradients.view());
    assert!(catch_unwind(AssertUnwindSafe(large)).is_err());
    // Summed on their own, these two would lose the 1.
    writer.push(&table, &[7, 7], array![[-1e8], [1.0]].view())?;
    writer.commit()?;
    store.step()?;
    assert_eq!(store.snapshot().lookup(&table, &[7])?, array![[-1.0]]);
    Ok(())
}
