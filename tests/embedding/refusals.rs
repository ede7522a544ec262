//! Bad input names the thing and the cause, and changes nothing.

use tensorhold::Error;
use tensorhold::embedding::{Bags, DType, EmbeddingStore, Init, Optimizer, TableConfig};
use tensorhold::ndarray::{Array2, array};

use crate::common::message;
use crate::support::*;

#[test]
fn settings_out_of_range_are_refused() {
    let (store, _) = store_with(counters(1));
    let (plain, with) = (|| counters(2), |optimizer| counters(2).optimizer(optimizer));
    let refusals = [
        (TableConfig::new(0), "dimension"),
        (TableConfig::new(usize::MAX), "dimension"),
        (plain().admit_after(0), "`admit_after`"),
        (plain().evict_idle(0), "`evict_idle`"),
        (plain().max_rows(0), "`max_rows`"),
        (plain().max_waiting(0), "`max_waiting`"),
        (plain().dtype(DType::F64), "element type"),
        (plain().init(Init::Uniform(1.0, 0.0)), "initial row"),
        (
            plain().init(Init::Uniform(f32::MIN, f32::MAX)),
            "initial row",
        ),
        (plain().init(Init::Normal(f32::NAN, 1.0)), "initial row"),
        (plain().init(Init::Normal(0.0, -1.0)), "initial row"),
        (
            plain().init(Init::Normal(0.0, 2e4)).dtype(DType::F16),
            "initial row",
        ),
        (with(Optimizer::sgd(-1.0)), "learning rate"),
        (with(Optimizer::sgd(1e300)), "learning rate"),
        (
            with(Optimizer::sgd(1.0).weight_decay(f64::NAN)),
            "weight decay",
        ),
        (
            with(Optimizer::sgd(1.0).max_gradient_norm(0.0)),
            "limit on the gradient's norm",
        ),
        (with(Optimizer::sgd(1.0).epsilon(1.0)), "optimiser"),
        (with(Optimizer::adagrad(1.0).betas(0.5, 0.5)), "optimiser"),
        (
            with(Optimizer::adam(1.0).initial_accumulator(1.0)),
            "optimiser",
        ),
        (with(Optimizer::adam(1.0).betas(0.5, 1.0)), "beta"),
        (with(Optimizer::adam(1.0).epsilon(1e-60)), "epsilon"),
        (
            with(Optimizer::adagrad(1.0).initial_accumulator(-1.0)),
            "initial accumulator",
        ),
    ];
    for (config, what) in refusals {
        let message = message(store.add_table("users", config));
        assert!(
            message.starts_with(&format!("invalid {what}: for table `users`, ")),
            "{message}"
        );
    }
    assert_eq!(
        message(store.add_table("items", plain())),
        "the store already has a table `items`"
    );
    assert_eq!(message(store.table("users")), "no table is named `users`");
}

#[test]
fn a_table_of_another_store_is_refused() {
    let ((store, table), (_, foreign)) = (store_with(counters(1)), store_with(counters(1)));
    count(&store, &table, &[1]);
    let (snapshot, mut writer, row) = (store.snapshot(), store.writer(0), array![[1.0]]);
    let bags = Bags::new(&[1], &[0]).unwrap();
    let messages = [
        message(snapshot.lookup(&foreign, &[1])),
        message(snapshot.pool(&foreign, &bags)),
        message(snapshot.export(&foreign)),
        message(writer.lookup(&foreign, &[1])),
        message(writer.push(&foreign, &[1], row.view())),
        message(writer.push_pooled(&foreign, &bags, row.view())),
        message(writer.assign(&foreign, &[1], row.view())),
        message(writer.remove(&foreign, &[1])),
        message(store.learning_rate(&foreign)),
        message(store.set_learning_rate(&foreign, 0.5)),
    ];
    assert_eq!(
        messages,
        ["invalid table: `items` belongs to another store"; 10]
    );
    assert_eq!(
        (snapshot.len(&foreign), snapshot.contains(&foreign, 1)),
        (0, false)
    );
}

#[test]
fn a_refused_call_leaves_the_writers_others() {
    let (store, table) = store_with(counters(2).dtype(DType::F16));
    let (mut writer, good, bad) = (
        store.writer(7),
        array![[-1.0, -2.0]],
        array![[0.0, 0.0], [0.0, f32::INFINITY]],
    );
    writer.push(&table, &[1], good.view()).unwrap();
    let bags = |offsets| Bags::new(&[5, 6], offsets).unwrap();
    let refusals = [
        (
            writer.push(&table, &[1, 9], bad.view()),
            "the gradient of id 9 in table `items` from key 7 holds a NaN",
        ),
        (
            writer.push(&table, &[1, 9], bad.t()),
            "the gradient of id 9 in",
        ),
        (
            writer.push_pooled(&table, &bags(&[0, 1]), bad.view()),
            "the gradient of id 6 in",
        ),
        (
            writer.push_pooled(&table, &bags(&[0, 2]), bad.view()),
            "the gradient of an empty bag in",
        ),
        (
            writer.assign(&table, &[3], array![[7e4, 0.0]].view()),
            "the assigned row of id 3 in",
        ),
        (
            writer.push(&table, &[1, 2], good.view()),
            "invalid gradients: for table `items`, expected the shape (2, 2), got (1, 2)",
        ),
        (
            writer.assign(&table, &[1], good.t()),
            "invalid rows: for table `items`, expected the shape (1, 2), got (2, 1)",
        ),
        (
            writer.lookup_into(&table, &[1], Array2::zeros((1, 3)).view_mut()),
            "invalid output: for table `items`, expected",
        ),
    ];
    for (refused, expected) in refusals {
        let message = message(refused);
        assert!(message.starts_with(expected), "{message}");
    }
    writer.push(&table, &[1], good.view()).unwrap();
    writer.commit().unwrap();
    store.step().unwrap();
    assert_eq!(
        store.snapshot().export(&table).unwrap(),
        (vec![1], array![[2.0, 4.0]])
    );
}

#[test]
fn a_step_that_overflows_publishes_no_table_and_keeps_the_commits() {
    let (store, items) = store_with(counters(1));
    let users = store
        .add_table("users", counters(1).dtype(DType::F16))
        .unwrap();
    push(&store, &items, &[1], -1.0);
    push(&store, &users, &Vec::from_iter((5..5000).rev()), -65536.0);
    for _ in 0..2 {
        assert!(
            message(store.step()).starts_with("the updated row of id 5 in table `users`, or its")
        );
        let snapshot = store.snapshot();
        assert_eq!(
            (snapshot.step(), snapshot.export(&items).unwrap().0),
            (0, vec![])
        );
    }
    assert!(
        message(store.set_learning_rate(&users, f32::NAN)).starts_with("invalid learning rate")
    );
    store.set_learning_rate(&users, 0.5).unwrap();
    let report = store.step().unwrap();
    assert_eq!((report.step, report.commits, report.admitted), (1, 2, 4996));
    assert_eq!(
        store.snapshot().lookup(&users, &[5]).unwrap(),
        array![[32768.0]]
    );
    assert_eq!(store.learning_rate(&users).unwrap(), 0.5);
}

#[test]
fn discarding_the_gradients_of_a_failed_step_keeps_its_edits_in_order() {
    let (store, table) = store_with(counters(1));
    count(&store, &table, &[1]);
    let mut writer = store.writer(0);
    writer.remove(&table, &[1]).unwrap();
    writer
        .assign(&table, &[2, 3], array![[2.0], [3.0]].view())
        .unwrap();
    writer
        .push(&table, &[2, 2], array![[f32::MAX], [f32::MAX]].view())
        .unwrap();
    writer.commit().unwrap();
    assert!(message(store.step()).ends_with("until `discard_gradients`"));

    let mut writer = store.writer(0);
    writer.assign(&table, &[3], array![[4.0]].view()).unwrap();
    writer.commit().unwrap();
    push(&store, &table, &[5], 1.0);
    store.discard_gradients();
    assert_eq!(count(&store, &table, &[3]).commits, 3);
    assert_eq!(
        store.snapshot().export(&table).unwrap(),
        (vec![2, 3], array![[2.0], [5.0]])
    );
}

#[test]
fn a_name_that_is_taken_can_be_matched() {
    let store = EmbeddingStore::new(1);
    store.add_table("items", TableConfig::new(4)).unwrap();
    let again = store.add_table("items", TableConfig::new(5));
    assert!(matches!(again, Err(Error::TableExists { name, .. }) if name == "items"));
    assert_eq!(store.table("items").unwrap().dim(), 4);
}
