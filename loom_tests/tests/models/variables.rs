//! A variable space, and proxies over it.

use tensorhold_loom_tests::{Model, Scene};
use tensorhold_reference::Pick;
use tensorhold_reference::variables::Call::*;
use tensorhold_reference::variables::Op::{self, On, OnClone};
use tensorhold_reference::variables::{Address, Key, Layer, Name, New, Real};

const SPACE: Layer = Pick(0);
const PROXY: Layer = Pick(1);
/// A proxy over the first.
const TOP: Layer = Pick(2);

const NAME: Name = Pick(0);
const BY_NAME: Key = Key::Named(NAME);
const HERE: Address = Address(Pick(3), Pick(0));
const AT_HERE: Key = Key::At(HERE);
const ELSEWHERE: Key = Key::At(Address(Pick(0), Pick(0)));

/// A variable that can be told from others by its size.
const fn named(bytes: u8) -> New {
    New {
        bytes: Pick(bytes),
        name: Some(NAME),
        address: None,
    }
}

fn put(layer: Layer, bytes: u8) -> Op {
    On(layer, Put(AT_HERE, named(bytes)))
}

pub fn models() -> Vec<Model> {
    let empty = Scene::<Real>::new("variables", ()).inspected_by([On(PROXY, Variables)]);
    let backed = empty.after([put(SPACE, 1)]);
    let get = On(PROXY, Get(BY_NAME));
    let by_name = |layer, bytes| On(layer, Put(BY_NAME, named(bytes)));

    // A variable without a name has one record rather than two, which saves most interleavings.
    let nameless = |layer, bytes| {
        On(
            layer,
            Put(
                AT_HERE,
                New {
                    name: None,
                    ..named(bytes)
                },
            ),
        )
    };
    let writes = [
        ("put", nameless(SPACE, 2)),
        ("remove", On(SPACE, Remove(AT_HERE))),
    ];
    let reads = [
        ("get_through_a_proxy", On(PROXY, Get(AT_HERE))),
        ("usage", On(PROXY, Usage)),
    ];
    let one = empty.after([nameless(SPACE, 1)]);
    let mut models = one.matrix(&writes, &reads);
    models.extend([
        backed.pair(
            "put_against_get_by_name_through_a_proxy",
            &put(SPACE, 2),
            &get,
        ),
        backed.pair(
            "remove_against_get_by_name_through_a_proxy",
            &On(SPACE, Remove(BY_NAME)),
            &get,
        ),
        empty.pair(
            "put_by_name_against_put",
            &by_name(SPACE, 1),
            &put(SPACE, 2),
        ),
        empty.pair(
            "put_by_name_against_remove",
            &by_name(SPACE, 1),
            &On(SPACE, Remove(BY_NAME)),
        ),
        empty.race(
            "two_layers_put_and_a_reader",
            [
                &[nameless(SPACE, 1)],
                &[nameless(PROXY, 2)],
                &[On(PROXY, Get(AT_HERE))],
            ],
        ),
        one.pair(
            "put_against_get",
            &nameless(SPACE, 2),
            &On(SPACE, Get(AT_HERE)),
        ),
        (empty.pair(
            "update_against_read",
            &put(SPACE, 1),
            &On(SPACE, Get(BY_NAME)),
        ))
        .always_unbounded(),
        backed.pair("proxy_put_against_get_by_name", &put(PROXY, 2), &get),
        backed.pair(
            "proxy_put_against_variables",
            &put(PROXY, 2),
            &On(PROXY, Variables),
        ),
        backed.pair(
            "move_of_a_name_against_get",
            &On(SPACE, Put(ELSEWHERE, named(2))),
            &get,
        ),
        backed.pair("put_against_clone", &put(SPACE, 2), &OnClone(SPACE, Len)),
        empty.pair(
            "two_puts_of_one_new_name",
            &by_name(PROXY, 1),
            &by_name(PROXY, 2),
        ),
        (empty.after([nameless(PROXY, 1)])).pair(
            "proxy_remove_against_put",
            &On(PROXY, Remove(AT_HERE)),
            &nameless(PROXY, 2),
        ),
        // The lower variable is hidden from the moment it exists, so no read may return it.
        empty.race(
            "put_above_then_below_against_get",
            [&[put(PROXY, 1), put(SPACE, 2)], &[On(PROXY, Get(BY_NAME))]],
        ),
        // One layer or the other has the variable at every instant, so no read may miss it.
        empty.after([nameless(TOP, 1)]).race(
            "put_between_then_remove_above_against_get",
            [
                &[nameless(PROXY, 2), On(TOP, Remove(AT_HERE))],
                &[On(TOP, Get(AT_HERE))],
            ],
        ),
    ]);

    let output = New {
        address: Some(HERE),
        ..named(4)
    };
    let calls = [
        ("put", Put(AT_HERE, named(2))),
        ("put_by_name", Put(BY_NAME, named(3))),
        ("put_output", PutOutput(output)),
        ("replace", Replace(named(5))),
        ("remove", Remove(BY_NAME)),
        ("get", Get(BY_NAME)),
        ("contains", Contains(AT_HERE)),
        ("contains_external", ContainsExternal(BY_NAME)),
        ("variables", Variables),
        ("external_variables", ExternalVariables),
        ("placeholders", Placeholders),
        ("len", Len),
        ("is_empty", IsEmpty),
        ("usage", Usage),
        ("layer_usage", LayerUsage),
    ];
    let mut ops = calls.map(|(name, call)| (name, On(PROXY, call))).to_vec();
    ops.extend([("clone", OnClone(SPACE, Len)), ("put_below", put(SPACE, 5))]);
    models.extend(backed.after([put(PROXY, 1)]).freeze_each(&ops));
    models
}
