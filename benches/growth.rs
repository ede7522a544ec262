//! How the cost of an operation grows with what is already there.

use std::cell::Cell;
use std::sync::Arc;

use tensorhold::ndarray::arr0;
use tensorhold::{
    DependencyMap, Group, Result, Tensor, Variable, VariableProxy, VariableSpace, Variables,
};
use tensorhold_benches::timing::{Harness, Stopwatch};

const SMALL: usize = 100;
const LARGE: usize = 100_000;

/// Operations between two readings of the clock. Few, so that a small map stays small.
const BATCH: usize = 10;

fn main() -> Result<()> {
    let harness = Harness::from_args();
    println!("| Operation | {SMALL} | {LARGE} | Ratio | Quartiles of the ratio |");
    println!("|---|---|---|---|---|");

    let spaces = [space(SMALL)?, space(LARGE)?];
    compare(&harness, "make a proxy", &spaces, |space, watch| {
        watch.time(0..BATCH, |_| VariableProxy::new(space.clone()));
    });
    compare(&harness, "clone a space", &spaces, |space, watch| {
        watch.time(0..BATCH, |_| VariableSpace::clone(space));
    });
    drop(spaces);

    let crowds = [Crowd::new(SMALL), Crowd::new(LARGE)];
    for (name, step) in [
        ("`add`", Step::Add),
        ("`dependants_of_group`", Step::Query),
        ("`remove_group`", Step::Remove),
    ] {
        compare(&harness, name, &crowds, |crowd, watch| {
            crowd.visit(step, watch);
        });
    }
    Ok(())
}

/// Prints one row: `case` on the small subject and on the large one.
fn compare<S>(
    harness: &Harness,
    name: &str,
    [small, large]: &[S; 2],
    case: impl Fn(&S, &mut Stopwatch),
) {
    let on = |subject| {
        let case = &case;
        move |watch: &mut Stopwatch| case(subject, watch)
    };
    let [small, large] = harness.interleave([&mut on(small), &mut on(large)]);
    let [low, ratio, high] = large.over(&small).quartiles();
    let (small, large) = (small.median(), large.median());
    println!("| {name} | {small:.0} ns | {large:.0} ns | {ratio:.2} | {low:.2} to {high:.2} |");
}

fn space(variables: usize) -> Result<Arc<VariableSpace>> {
    let space = VariableSpace::new();
    for id in (1..).take(variables) {
        let weight = Variable::new(Tensor::from(arr0(id))).named(&format!("w{id}"));
        space.put(-id, weight)?;
    }
    assert_eq!(space.len(), variables);
    Ok(Arc::new(space))
}

/// One tensor that many groups share.
struct Crowd {
    map: DependencyMap<usize>,
    /// Groups on that tensor which are not in the map. Each was made next to one that is: groups
    /// made afterwards would have a shallow branch of the trie to themselves.
    visitors: Vec<Group>,
    next: Cell<usize>,
}

/// A prime, so that steps of this length reach every visitor, in a scattered order.
const STRIDE: usize = 7919;

#[derive(Clone, Copy)]
enum Step {
    Add,
    Query,
    Remove,
}

impl Crowd {
    fn new(groups: usize) -> Self {
        let (tensor, map) = (Tensor::from(arr0(0)), DependencyMap::new());
        let visitors = (1..=groups).map(|element| {
            assert!(map.add(&Group::new([&tensor]), element));
            Group::new([&tensor])
        });
        let (visitors, next) = (visitors.collect(), Cell::new(0));
        Self {
            map,
            visitors,
            next,
        }
    }

    /// Adds, queries and removes a batch of visitors. Only the `timed` step goes on `watch`.
    fn visit(&self, timed: Step, watch: &mut Stopwatch) {
        let groups = [(); BATCH].map(|()| {
            self.next
                .set((self.next.get() + STRIDE) % self.visitors.len());
            &self.visitors[self.next.get()]
        });
        let (a, b) = (&mut Stopwatch::default(), &mut Stopwatch::default());
        let (add, query, remove) = match timed {
            Step::Add => (watch, a, b),
            Step::Query => (a, watch, b),
            Step::Remove => (a, b, watch),
        };
        add.time(groups, |group| assert!(self.map.add(group, 0)));
        query.time(groups, |group| {
            assert_eq!(self.map.dependants_of_group(group), [0]);
        });
        remove.time(groups, |group| {
            assert_eq!(self.map.remove_group(group).elements, [0]);
        });
    }
}
