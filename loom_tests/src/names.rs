//! Names that give the map a wanted shape.
//!
//! A loom build has fixed 4-bit hashes, but which names collide is up to the hasher's version. So
//! this asks the map: a lookup takes extra steps in a bucket, and none to walk a branch.

use std::cell::Cell;
use std::rc::Rc;

use tensorhold::model;
use tensorhold::ndarray::arr0;
use tensorhold::{ConcurrentHolder, Holder};
use tensorhold_reference::holder::Name;

use crate::model::{MODES, Search};

/// Four of the holder's names.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    /// The name that the models race on.
    pub target: Name,
    /// Has the target's hash, so that the two share a bucket.
    pub colliding: Name,
    /// Have other hashes, so that they put the target below a branch.
    pub neighbours: [Name; 2],
}

impl Names {
    /// Call it outside a model.
    pub fn find() -> Self {
        let mut pairs = Name::all().flat_map(|a| Name::all().map(move |b| (a, b)));
        let found = pairs.find(|&(a, b)| a != b && collide(a, b));
        let (target, colliding) = found.expect("two of the names collide");
        let mut others = Name::all().filter(|&name| name != target && !collide(target, name));
        Self {
            target,
            colliding,
            neighbours: [(); 2].map(|()| others.next().expect("most names do not collide")),
        }
    }
}

fn collide(name: Name, other: Name) -> bool {
    let search = Search {
        mode: MODES[0],
        threads: 1,
        bound: None,
        budget: usize::MAX,
    };
    let explored = search.explore(move |_| {
        let steps = Rc::new(Cell::new(0));
        let counter = steps.clone();
        model::set_step_hook(move |_| counter.update(|steps| steps + 1));

        let holder = ConcurrentHolder::new();
        let [alone, together] = [name, other].map(|added| {
            holder.set(&added.name(), arr0(0).into()).unwrap();
            steps.set(0);
            assert!(holder.contains(&name.name()));
            steps.get()
        });
        together > alone
    });
    explored.is_some_and(|(answers, _)| answers.contains(&true))
}
