//! Many threads on one space, proxy or store.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use tensorhold::{FlowPath, Result, Stash, TensorList, VariableProxy, VariableSpace, Variables};

use crate::common::{in_parallel, number, scalar, while_repeating};
use crate::fixtures::{assert_coherent, named, space_and_proxy, value};

#[test]
fn concurrent_requests_each_read_their_own_results() -> Result<()> {
    let space = Arc::new(VariableSpace::new());
    space.put(1, named("result", -1))?;
    in_parallel(8, |thread| {
        let proxy = VariableProxy::new(space.clone());
        for result in (0..200).map(|step| step * 8 + thread as i64) {
            proxy.put(1, scalar(result)).unwrap();
            assert_eq!(value(&proxy, "result"), Some(result));
        }
    });
    assert_eq!(value(&*space, "result"), Some(-1));
    Ok(())
}

#[test]
fn racing_puts_to_one_space_are_all_kept() {
    let space = VariableSpace::new();
    in_parallel(4, |thread| {
        for id in -50..50 {
            let address = (id, thread as u32);
            space.put(address, named("last", id)).unwrap();
            assert_eq!(value(&space, address), Some(id));
        }
    });
    assert_eq!(space.len(), 400);
    assert_coherent(&space, &["last"]);
}

#[test]
fn racing_puts_of_a_new_name_make_one_variable_and_one_remover_gets_it() {
    let (_, proxy) = space_and_proxy();
    let names = Vec::from_iter((0..200).map(|n| format!("v{n}")));
    in_parallel(4, |_| {
        for name in &names {
            proxy.put(name, scalar(1)).unwrap();
        }
    });
    assert_eq!(proxy.len(), 200);
    let removed = in_parallel(4, |_| {
        let removed = names.iter().filter_map(|name| proxy.remove(name).unwrap());
        removed.count()
    });
    assert_eq!((removed.iter().sum::<usize>(), proxy.len()), (200, 0));
}

#[test]
fn a_value_that_was_always_hidden_is_never_read() -> Result<()> {
    const HIDDEN: i64 = -1;
    let (space, proxy) = &space_and_proxy();
    space.put(1, named("x", 0))?;
    let flicker = || {
        proxy.put(1, scalar(1))?;
        space.put(1, scalar(HIDDEN))?;
        space.put(1, scalar(0))?;
        proxy.remove(1).map(drop)
    };
    while_repeating(
        1,
        |_| flicker,
        || {
            for _ in 0..5000 {
                let listed = proxy.variables()[0].tensor().map(number);
                for seen in [value(proxy, 1), value(proxy, "x"), listed] {
                    assert!(matches!(seen, Some(0 | 1)), "read {seen:?}");
                }
                assert_eq!(proxy.len(), 1);
            }
        },
    );
    Ok(())
}

#[test]
fn a_name_on_the_move_is_never_missing_or_shared() -> Result<()> {
    let ((space, proxy), steps) = (&space_and_proxy(), &AtomicI64::new(0));
    space.put(0, named("x", 0))?;
    let move_name = || {
        let id = steps.fetch_add(1, Ordering::Relaxed) % 3;
        space.put(id, named("x", id)).map(drop)
    };
    while_repeating(
        2,
        |_| move_name,
        || {
            for _ in 0..500 {
                let bearer = proxy.get("x")?;
                assert_eq!(bearer.address(), bearer.tensor().map(|t| (number(t), 0)));
                assert_coherent(&VariableSpace::clone(space), &["x"]);
            }
            Ok(())
        },
    )
}

#[test]
fn the_small_stores_lose_no_concurrent_write() -> Result<()> {
    let (stash, flow, list) = (Stash::new(), FlowPath::new(), TensorList::new());
    in_parallel(4, |_| {
        for _ in 0..100 {
            let position = list.next_position();
            let id = position as i64;
            list.write(position, scalar(id)).unwrap();
            stash.store(id, "mean", scalar(id));
            flow.update_frame(1, |frame| frame.cycles += 1);
            flow.update_node(1, |node| node.branch += 1);
        }
    });
    assert_eq!(
        (stash.len(), flow.frame(1).cycles, flow.node(1).branch),
        (400, 400, 400)
    );
    assert!(list.stack()?.view::<i64>()?.iter().copied().eq(0..400));
    Ok(())
}
