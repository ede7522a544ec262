//! Checkpoints that a release wrote, which every later release must open. The files in `fixtures/`
//! are never rewritten. A change to what we write adds new ones beside them.

use std::path::Path;

use tensorhold::{Result, checkpoint};

use crate::support::{assert_same, kinds, one, samples_for};

#[test]
fn the_first_releases_checkpoints_open() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoint/fixtures/0.1");
    for (name, _) in kinds() {
        let opened = checkpoint::open(folder.join(name))?;
        assert_same(&opened.load()?, &samples_for(name));
        if !name.ends_with("npz") {
            assert_eq!(opened.metadata()["step"], "12");
        }
    }
    let expected = one("f32", samples_for("f32.npy").get("f32")?.clone());
    assert_same(&checkpoint::load(folder.join("f32.npy"))?, &expected);
    Ok(())
}
