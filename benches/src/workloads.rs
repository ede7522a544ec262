//! The inputs that every side of a comparison gets.

use std::hash::Hash;

use tensorhold::ndarray::Array1;
use tensorhold::{ConcurrentHolder, Group, Holder, Tensor};

/// The hasher that tensorhold uses, and so every peer too.
pub type Hasher = foldhash::fast::RandomState;

/// A small tensor, so that the store's work is all that is timed.
pub fn tensor() -> Tensor {
    Array1::<f32>::zeros(4).into()
}

/// Names like a transformer's, each with a tensor of its own.
pub fn model(names: usize) -> Vec<(String, Tensor)> {
    const PARTS: [&str; 10] = [
        "self_attn.q_proj.weight",
        "self_attn.k_proj.weight",
        "self_attn.v_proj.weight",
        "self_attn.o_proj.weight",
        "self_attn.o_proj.bias",
        "mlp.gate_proj.weight",
        "mlp.up_proj.weight",
        "mlp.down_proj.weight",
        "input_layernorm.weight",
        "post_attention_layernorm.weight",
    ];
    let name = |n: usize| {
        format!(
            "model.layers.{}.{}",
            n / PARTS.len(),
            PARTS[n % PARTS.len()]
        )
    };
    (0..names).map(|n| (name(n), tensor())).collect()
}

/// A holder with these tensors.
pub fn holder(model: &[(String, Tensor)]) -> ConcurrentHolder {
    let holder = ConcurrentHolder::new();
    holder
        .set_all(model.iter().cloned())
        .expect("a host takes any tensor");
    holder
}

/// The items in an order that depends on `seed` alone.
pub fn shuffled<T>(items: &[T], seed: usize) -> Vec<&T> {
    let mut items = Vec::from_iter(items);
    fastrand::Rng::with_seed(seed as u64).shuffle(&mut items);
    items
}

/// `count` rows below `rows`, of which row `r` comes about as often as `1 / (r + 1)`.
pub fn zipf(rows: usize, count: usize, seed: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let row = |_| ((rows as f64 + 1.0).powf(random.f64()) as usize).clamp(1, rows) - 1;
    (0..count).map(row).collect()
}

/// The inputs of each operation in a network. One reads the last result, every third also reads an
/// earlier one, as a skip connection does, and every second reads one of the `weights`.
pub fn graph(operations: usize, weights: &[Tensor]) -> Vec<Group> {
    let results = Vec::from_iter((0..operations).map(|_| tensor()));
    let inputs = |n: usize| {
        let skip = n.is_multiple_of(3).then(|| &results[n.saturating_sub(4)]);
        let weight = n.is_multiple_of(2).then(|| &weights[n / 2 % weights.len()]);
        Group::new([Some(&results[n]), skip, weight].into_iter().flatten())
    };
    (0..operations).map(inputs).collect()
}

/// Papaya at its quickest here: with room to spare, resizing all at once, and freeing in large
/// batches, since each batch costs it a system call.
pub fn papaya<K: Hash + Eq, V>(
    capacity: usize,
    entries: impl IntoIterator<Item = (K, V)>,
) -> papaya::HashMap<K, V, Hasher> {
    let map = papaya::HashMap::builder()
        .capacity(capacity)
        .resize_mode(papaya::ResizeMode::Blocking)
        .collector(seize::Collector::new().batch_size(256))
        .hasher(Hasher::default())
        .build();
    (&map).extend(entries);
    map
}
