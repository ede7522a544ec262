use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use tensorhold::embedding::{
    DType, EmbeddingStore, SHARDS, TableConfig, Threads, Transport, fail_across,
};
use tensorhold::ndarray::{Array2, arr0};
use tensorhold::{Error, Result, Snapshot};

use crate::channels::{Channels, Faulty, on_ranks};
use crate::common::message;
use crate::job::{JOB, rows, together};

/// What all of 3 ranks are told when rank 1 does `wrong` before a step. The run then goes on as if unbroken.
fn told(wrong: impl Fn(&EmbeddingStore) -> Result<()> + Sync) -> String {
    let (said, ranks): (Vec<_>, Vec<_>) = on_ranks(3, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        JOB.go_to(2, &store, transport).unwrap();
        let before = rows(&store.snapshot());
        JOB.commit(&store, transport).unwrap();
        if transport.rank() == 1 {
            let _ = wrong(&store);
        }
        let [said, again] = [(); 2].map(|()| message(store.step_across(transport, None)));
        assert_eq!(said, again);
        assert!(store.snapshot().step() == 2 && rows(&store.snapshot()) == before);

        store.discard_pending();
        store
            .set_learning_rate(&store.table("wide").unwrap(), 0.1)
            .unwrap();
        JOB.go_to(5, &store, transport).unwrap();
        (said, rows(&store.snapshot()))
    })
    .into_iter()
    .unzip();
    assert!(together(ranks) == JOB.alone(5).unwrap().1);
    assert!(said.iter().all(|text| *text == said[0]), "{said:?}");
    said[0].clone()
}

/// Commits a gradient for an id of rank 2.
fn push(store: &EmbeddingStore, key: u64, width: usize, value: f32) -> Result<()> {
    let id = (0..).find(|&id| store.snapshot().rank_of(id) == 2).unwrap();
    let mut writer = store.writer(key);
    writer.push(
        &store.table("wide")?,
        &[id],
        Array2::from_elem((1, width), value).view(),
    )?;
    writer.commit()
}

#[test]
fn one_ranks_fault_is_every_ranks_error_and_changes_nothing() {
    let unfetched = |store: &EmbeddingStore| {
        store
            .writer(1)
            .lookup(&store.table("wide")?, &Vec::from_iter(9000..9050))
            .map(drop)
    };
    for (said, expected) in [
        (
            told(|store| push(store, 1, 64, f32::NAN)),
            "rank 1 failed: the gradient of id",
        ),
        (
            told(|store| push(store, 1, 5, 0.0)),
            "rank 1 failed: invalid gradients",
        ),
        (told(unfetched), "rank 1 failed: id 90"),
        (
            told(|store| push(store, 1, 64, f32::MAX)),
            "rank 2 failed: the updated row of id",
        ),
        (
            told(|store| push(store, 2, 64, 0.0)),
            "rank 1 and rank 2 both have a commit with key 2",
        ),
        (
            told(|store| store.set_learning_rate(&store.table("wide")?, 0.5)),
            "rank 1 has the learning rate 0.5 for table \"wide\", and rank 0 has the learning rate 0.1",
        ),
    ] {
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn discarding_gradients_forgets_a_refusal_and_keeps_every_ranks_edits() {
    let ids = on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        let (table, key) = (store.table("wide").unwrap(), transport.rank() as u64);
        let (mut writer, row) = (store.writer(key), Array2::ones((1, 64)));
        writer.assign(&table, &[key], row.view()).unwrap();
        writer.push(&table, &[9], row.view()).unwrap();
        writer.push(&table, &[9], row.t()).unwrap_err();
        writer.commit().unwrap();
        assert!(message(store.step_across(transport, None)).contains("`discard_gradients`"));
        store.discard_gradients();
        store.step_across(transport, None).unwrap();
        store.snapshot().ids(&table).unwrap()
    });
    let mut ids = ids.concat();
    ids.sort_unstable();
    assert_eq!(ids, [0, 1]);
}

#[test]
fn one_ranks_dense_weights_that_cannot_be_saved_fail_the_step_on_all() {
    on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        let text = Snapshot::from_iter([("w", arr0(String::new()).into())]);
        let dense = (transport.rank() == 1).then_some(text);
        let said = message(store.step_across(transport, dense));
        assert!(
            said.starts_with("rank 1 failed: invalid dense weights: `w`"),
            "{said}"
        );
        assert_eq!(store.step_across(transport, None).unwrap().step, 1);
    });
}

#[test]
fn a_failed_step_keeps_every_ranks_commits() {
    let ranks = on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        JOB.commit(&store, transport).unwrap();
        let error = match transport.rank() {
            0 => store.step_across(transport, None).unwrap_err(),
            _ => fail_across(transport, "no data"),
        };
        assert_eq!(error.to_string(), "rank 1 failed: no data");
        store.step_across(transport, None).unwrap();
        rows(&store.snapshot())
    });
    assert!(together(ranks) == JOB.alone(1).unwrap().1);
}

#[test]
fn ranks_that_differ_are_refused_by_name() {
    let usual = TableConfig::new(4);
    for (seed, name, config, expected) in [
        (
            2,
            "t",
            usual.clone(),
            "rank 2 has the seed 2, and rank 0 has the seed 1",
        ),
        (
            1,
            "t\n",
            usual.clone(),
            "rank 2 has \"t\\n\" as table 0, and",
        ),
        (
            1,
            "t",
            TableConfig::new(5),
            "rank 2 has rows of 5 for table",
        ),
        (
            1,
            "t",
            usual.clone().dtype(DType::F16),
            "rank 2 has weights of",
        ),
        (
            1,
            "t",
            usual.clone().max_rows(99),
            "rank 2 has `max_rows` Some(99)",
        ),
    ] {
        on_ranks(3, |transport| {
            let (seed, name, config) = if transport.rank() == 2 {
                (seed, name, &config)
            } else {
                (1, "t", &usual)
            };
            let store = EmbeddingStore::sharded(seed, transport).unwrap();
            store.add_table(name, config.clone()).unwrap();
            for said in [
                message(store.fetch_across(transport, [])),
                message(store.step_across(transport, None)),
            ] {
                assert!(said.contains(expected), "{said}");
            }
        });
    }
}

#[test]
fn a_wrong_call_is_refused_on_every_rank() {
    type Call = fn(&EmbeddingStore, &mut Channels) -> Result<()>;
    let calls: [(Call, &str); 3] = [
        (
            |store, transport| store.step_across(transport, None).map(drop),
            "rank 1 has called `step_across`, and rank 0 has called `fetch_across`",
        ),
        (
            |_, transport| EmbeddingStore::new(1).fetch_across(transport, []).map(drop),
            "rank 1 failed: invalid store: it has the shards of rank 0 of 1",
        ),
        (
            |store, transport| {
                let table = JOB.on_a_rank(transport)?.table("wide")?;
                store
                    .fetch_across(transport, [(&table, &[1][..])])
                    .map(drop)
            },
            "rank 1 failed: invalid table: `wide` belongs to another store",
        ),
    ];
    on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        assert!(message(store.step()).contains("needs `step_across`"));
        for (call, expected) in calls {
            let said = message(match transport.rank() {
                0 => store.fetch_across(transport, []).map(drop),
                _ => call(&store, transport),
            });
            assert!(said.contains(expected), "{said}");
        }
    });
    on_ranks(SHARDS + 1, |transport| {
        assert!(message(JOB.on_a_rank(transport)).contains("from 1 to 64 ranks"))
    });
}

#[test]
fn a_rank_that_dies_at_any_exchange_is_an_error_on_the_others() {
    for exchanges in 0..4 {
        let said = on_ranks(3, |transport| {
            if transport.rank() == 1 {
                transport.deaf_after = exchanges;
            }
            message(JOB.go_to(2, &JOB.on_a_rank(transport).unwrap(), transport))
        });
        assert!(
            [&said[0], &said[2]]
                .iter()
                .all(|said| said.ends_with("has gone")),
            "{said:?}"
        );
    }
}

#[test]
fn a_rank_that_begins_a_step_again_is_not_taken_to_have_agreed() {
    on_ranks(2, |transport| {
        let (store, mut exchanges) = (JOB.on_a_rank(transport).unwrap(), 1..);
        let hiccup = |sound: &mut Channels, outgoing| match exchanges.next() {
            Some(2) => Err(Error::other("try again")),
            _ => sound.all_to_all(outgoing),
        };
        if transport.rank() == 1 {
            assert_eq!(
                message(store.step_across(&mut Faulty(transport, hiccup), None)),
                "try again"
            );
        }
        let said = message(store.step_across(transport, None));
        assert!(said.contains("rank 0 has come to exchange 2"), "{said}");
        assert_eq!(store.snapshot().step(), 0);
    });
}

#[test]
fn a_transport_that_reorders_messages_is_refused() {
    on_ranks(3, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        let reversed = |sound: &mut Channels, outgoing| {
            Ok(sound.all_to_all(outgoing)?.into_iter().rev().collect())
        };
        let said = message(store.fetch_across(&mut Faulty(transport, reversed), []));
        assert!(said.contains("in place 0 is not rank 0's"), "{said}");
    });
}

#[test]
fn an_id_that_was_not_fetched_can_be_matched_and_then_fetched() {
    on_ranks(2, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        let (table, other) = (store.table("wide").unwrap(), 1 - transport.rank());
        let theirs = (0..).find(|&id| store.snapshot().rank_of(id) == other);
        let refusal = store.snapshot().lookup(&table, &[theirs.unwrap()]);
        let Err(Error::NotFetched {
            table_name,
            id,
            owner,
            ..
        }) = refusal
        else {
            panic!("{refusal:?}");
        };
        assert_eq!((&*table_name, Some(id), owner), ("wide", theirs, other));
        let fetched = store.fetch_across(transport, [(&table, &[id][..])]);
        fetched.unwrap().lookup(&table, &[id]).unwrap();
    });
}

#[test]
fn only_a_rank_that_failed_has_an_error_of_its_own() {
    on_ranks(3, |transport| {
        let store = JOB.on_a_rank(transport).unwrap();
        if transport.rank() == 1 {
            push(&store, 1, 64, f32::MAX).unwrap();
        }
        let Err(Error::Rank { rank: 2, own, .. }) = store.step_across(transport, None) else {
            panic!("rank 2 holds the row that overflows");
        };
        match own.map(|own| *own) {
            Some(Error::NotFiniteEmbedding { table_name, .. }) => {
                assert_eq!((transport.rank(), &*table_name), (2, "wide"));
            }
            own => assert!(own.is_none() && transport.rank() != 2),
        }
    });
}

#[test]
fn a_rank_that_finds_no_save_can_match_that() {
    let folder = tempfile::tempdir().unwrap();
    on_ranks(2, |transport| {
        let error = EmbeddingStore::restore_across(transport, folder.path(), None).unwrap_err();
        let Error::Rank { own: Some(own), .. } = error else {
            panic!("{error}");
        };
        assert!(
            matches!(*own, Error::NoSuchSave { step: None, .. }),
            "{own}"
        );
    });
}

#[test]
fn a_panic_anywhere_in_a_call_is_told_to_the_other_ranks_once() {
    /// Panics in the middle of the first step that asks for its threads.
    struct Broken(AtomicBool);

    impl Threads for Broken {
        fn count(&self) -> usize {
            assert!(!self.0.swap(false, Ordering::Relaxed), "no threads");
            1
        }

        fn run(&self, work: &(dyn Fn() + Sync)) {
            work();
        }
    }

    on_ranks(2, |transport| {
        let is_broken = transport.rank() == 1;
        let store = JOB.on_a_rank(transport).unwrap();
        let (table, key) = (store.table("wide").unwrap(), transport.rank() as u64);
        let (ids, mut writer) = (Vec::from_iter(0..20_000), store.writer(key));
        let gradients = Array2::ones((ids.len(), 64));
        writer.push(&table, &ids, gradients.view()).unwrap();
        writer.commit().unwrap();
        let store = store.with_threads(Broken(is_broken.into()));

        let mut told = |call: &dyn Fn(&mut Channels) -> Result<()>| {
            let outcome = catch_unwind(AssertUnwindSafe(|| message(call(transport))));
            let expected = (!is_broken).then_some("rank 1 failed: it panicked");
            assert_eq!(outcome.ok().as_deref(), expected);
        };
        told(&|transport| store.step_across(transport, None).map(drop));
        told(&|transport| {
            let ids = [(&table, &ids[..])].into_iter();
            let ids = ids.inspect(|_| assert!(!is_broken, "no ids"));
            store.fetch_across(transport, ids).map(drop)
        });
        assert_eq!(store.step_across(transport, None).unwrap().commits, 2);
    });
}
