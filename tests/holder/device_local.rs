//! One tensor on several devices.

use tensorhold::half::f16;
use tensorhold::ndarray::{Array, Array2, arr0, array, s};
use tensorhold::{DeviceLocal, Host, Replication, Result, Tensor};

use crate::common::{in_parallel, increment, message, scalar};
use crate::fixtures::Probe;

const DEVICES: usize = 3;

fn on_hosts(replication: Replication, tensor: impl Into<Tensor>) -> Result<DeviceLocal> {
    DeviceLocal::new([Host; DEVICES], replication, tensor.into())
}

#[track_caller]
fn assert_everywhere(local: &DeviceLocal, expected: impl Into<Tensor>) {
    let expected = expected.into();
    assert_eq!(local.get(), expected);
    for device in 0..local.device_count() {
        assert_eq!(*local.get_on(device).unwrap(), expected);
    }
}

fn mean_on(local: &DeviceLocal, device: usize) -> f32 {
    let replica = local.get_on(device).unwrap();
    replica.view::<f32>().unwrap().mean().unwrap()
}

#[test]
fn text_reaches_every_device() -> Result<()> {
    let text = array!["first", "second"].mapv(String::from);
    assert_everywhere(&on_hosts(Replication::Eager, text.clone())?, text);
    Ok(())
}

#[test]
fn floats_of_each_width_keep_their_type() -> Result<()> {
    let numbers = Array::from_iter(1..=10_u8);
    for tensor in [
        Tensor::from(numbers.mapv(f64::from)),
        Tensor::from(numbers.mapv(f32::from)),
        Tensor::from(numbers.mapv(f16::from)),
    ] {
        assert_everywhere(&on_hosts(Replication::Eager, tensor.clone())?, tensor);
    }
    Ok(())
}

#[test]
fn a_thread_on_each_device_sees_an_eager_update() -> Result<()> {
    let local = on_hosts(Replication::Eager, array![1.0_f32, 2.0, 3.0, 4.0])?;
    let means = || in_parallel(DEVICES, |device| mean_on(&local, device));
    assert_eq!(means(), [2.5; DEVICES]);
    local.set(Array::from_elem(4, 5.0_f32).into())?;
    assert_eq!(means(), [5.0; DEVICES]);
    Ok(())
}

#[test]
fn threads_read_a_lazy_value_on_each_device_in_turn() -> Result<()> {
    let local = on_hosts(Replication::Lazy, Array::from_elem(4, 5.0_f32))?;
    for device in 0..DEVICES {
        assert_eq!(in_parallel(1, |_| mean_on(&local, device)), [5.0]);
    }
    Ok(())
}

#[test]
fn a_changed_copy_of_a_replica_shows_nowhere_until_it_is_published() -> Result<()> {
    let filled = |value: f64| Array2::from_elem((10, 10), value);
    let local = on_hosts(Replication::Eager, filled(0.0))?;
    let mut earlier = Vec::new();
    for device in 0..DEVICES {
        let replica = local.get_on(device)?;
        let changed = in_parallel(1, |_| &replica.view::<f64>().unwrap() + 1.0).remove(0);
        assert_everywhere(&local, filled(device as f64));
        local.set(changed.into())?;
        earlier.push(replica);
    }

    assert_everywhere(&local, filled(DEVICES as f64));
    for (device, replica) in earlier.iter().enumerate() {
        assert_eq!(**replica, filled(device as f64).into());
    }
    Ok(())
}

#[test]
fn a_scalar_of_text_and_a_strided_view_are_replicated() -> Result<()> {
    for replication in [Replication::Lazy, Replication::Eager] {
        let local = on_hosts(replication, arr0(String::new()))?;
        for text in ["short", "a good deal longer than before", "é"] {
            local.set(arr0(text.to_owned()).into())?;
            assert_everywhere(&local, arr0(text.to_owned()));
        }

        let mut matrix = array![[1, 2, 3], [4, 5, 6]];
        local.set(matrix.slice(s![.., ..;2]).into())?;
        matrix.fill(0);
        assert_everywhere(&local, array![[1, 3], [4, 6]]);
    }
    Ok(())
}

#[test]
fn lazy_writes_reach_devices_that_have_read_an_older_shape_or_nothing() -> Result<()> {
    let local = on_hosts(Replication::Lazy, array![1, 2])?;
    local.set(array![3, 4].into())?;
    assert_eq!(*local.get_on(0)?, array![3, 4].into());
    local.set(array![5, 6, 7].into())?;
    assert_eq!(*local.get_on(1)?, array![5, 6, 7].into());

    assert_eq!(local.set(array![8, 9, 0].into())?, array![5, 6, 7].into());
    assert_everywhere(&local, array![8, 9, 0]);
    Ok(())
}

#[test]
fn racing_updates_each_count_once() -> Result<()> {
    let local = on_hosts(Replication::Eager, scalar(0))?;
    in_parallel(4, |_| {
        for _ in 0..250 {
            local.update(increment).unwrap();
        }
    });
    assert_everywhere(&local, scalar(1000));
    Ok(())
}

#[test]
fn a_failed_eager_upload_keeps_the_old_value() -> Result<()> {
    let probe = Probe::default();
    let make = || {
        DeviceLocal::new(
            [Probe::default(), probe.clone()],
            Replication::Eager,
            scalar(1),
        )
    };
    let local = make()?;
    probe.set_full(true);

    let refusal = "cannot upload the tensor to device 1: out of memory";
    assert_eq!(message(make()), refusal);
    assert_eq!(message(local.set(scalar(2))), refusal);
    assert_eq!(message(local.update(increment)), refusal);
    assert_eq!((*local.get_on(0)?, *local.get_on(1)?), (1, 1));
    Ok(())
}

#[test]
fn it_counts_its_devices_and_describes_itself_without_elements() -> Result<()> {
    let local = on_hosts(Replication::Lazy, array![1.5_f32, 2.5])?;
    assert_eq!(local.device_count(), DEVICES);
    let described = format!("{local:?}");
    assert!(
        described.ends_with("f32, [2]), devices: 3 }"),
        "{described}"
    );
    Ok(())
}
