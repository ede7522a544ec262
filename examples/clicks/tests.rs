use std::fs;

use anyhow::Result;
use clap::Parser;
use indicatif::ProgressBar;

use crate::impressions::{self, FEATURES, INTEGERS, Impression, MISSING, bucket};
use crate::metrics::Metrics;
use crate::settings::Settings;

fn run<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<String> {
    let settings = Settings::try_parse_from(["clicks"].into_iter().chain(flags))?;
    let mut report = Vec::new();
    crate::run(&settings, &ProgressBar::hidden(), &mut report)?;
    Ok(String::from_utf8(report)?)
}

fn run_on(text: &str) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, text)?;
    run("--batch 16 --lr 0.1 --data"
        .split(' ')
        .chain(file.path().to_str()))
}

/// The number that ends the line that starts with `name`.
fn figure(report: &str, name: &str) -> f64 {
    let line = report.lines().find(|line| line.starts_with(name)).unwrap();
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// A line whose fields are empty, apart from the label, `I1` and `C1`.
fn line(label: &str, integer: &str, category: &str) -> String {
    format!(
        "{label}\t{integer}{}{category}{}",
        "\t".repeat(13),
        "\t".repeat(25)
    )
}

#[test]
fn it_learns_the_made_up_clicks() -> Result<()> {
    let report = run("--limit 6000 --epochs 1 --batch 128 --dim 4".split(' '))?;
    assert!(
        figure(&report, "log loss") < figure(&report, "before") - 0.02,
        "{report}"
    );
    assert!(figure(&report, "auc") > 0.63, "{report}");
    Ok(())
}

#[test]
fn the_digest_follows_the_seed_and_not_the_threads() -> Result<()> {
    let digest = |threads: u16, seed: u64| {
        let report =
            run(format!("--limit 1500 --dim 4 --threads {threads} --seed {seed}").split(' '))?;
        anyhow::Ok(report.split_once("digest: ").unwrap().1.to_owned())
    };
    let alone = digest(1, 1)?;
    assert_eq!(digest(2, 1)?, alone);
    assert_eq!(digest(5, 1)?, alone);
    assert_ne!(digest(1, 2)?, alone);
    Ok(())
}

#[test]
fn it_learns_from_a_file_what_only_a_pair_of_features_tells() -> Result<()> {
    let lines = [
        line("0", "1", "a"),
        line("1", "1", "b"),
        line("1", "2", "a"),
        line("0", "2", "b"),
    ];
    let report = run_on(&(lines.join("\n") + "\n").repeat(300))?;
    assert!(
        report.starts_with("1200 impressions, 600 clicked"),
        "{report}"
    );
    assert_eq!(figure(&report, "auc"), 1.0, "{report}");
    Ok(())
}

#[test]
fn empty_fields_and_lines_and_both_line_endings_are_read() -> Result<()> {
    let text = format!(
        "\u{feff}{}\r\n\r\n\n{}",
        line("1", "-2", "68fd1e64"),
        line("0", "", "")
    );
    let mut ids = [MISSING; FEATURES];
    let empty = Impression {
        clicked: false,
        ids,
    };
    (ids[0], ids[INTEGERS]) = (bucket(-2), 0x68fd_1e64);
    assert_eq!(
        impressions::read(text.as_bytes(), 9)?,
        [Impression { clicked: true, ids }, empty]
    );
    assert_eq!(impressions::read(text.as_bytes(), 1)?.len(), 1);
    Ok(())
}

#[test]
fn a_bad_row_is_refused_with_its_line_and_cause() {
    for (bad, cause) in [
        (line("", "1", "a"), "the label must be 0 or 1, not \"\""),
        (line("1", "1.5", "a"), "I1 must be an integer, not \"1.5\""),
        (line("1", "1", "xyz"), "C1 must be a hexadecimal number"),
        (
            line("1", "1", "123456789"),
            "C1 must be a hexadecimal number",
        ),
        ("1,2,3".to_owned(), "expected 40 fields"),
    ] {
        for (end, last) in [("\n", ""), ("\n", "\n"), ("\r\n", "\r\n")] {
            let error = run_on(&format!("{}{end}{end}{bad}{last}", line("0", "", ""))).unwrap_err();
            assert!(
                format!("{error:#}").contains(&format!("line 3: {cause}")),
                "{error:#}"
            );
        }
    }
}

#[test]
fn too_few_impressions_are_refused_and_one_label_has_no_auc() -> Result<()> {
    let one = line("0", "1", "a") + "\n";
    assert!(
        run_on(&one.repeat(4))
            .unwrap_err()
            .to_string()
            .contains("at least 5")
    );
    assert!(run_on(&one.repeat(5))?.contains("auc: none"));
    Ok(())
}

#[test]
fn small_integers_have_their_own_ids_and_large_ones_share() {
    assert_eq!(
        [0, 1, -1, 7, 8, 9, 10, 15, 16].map(bucket),
        [0, 2, 3, 14, 16, 16, 18, 22, 24]
    );
    assert_eq!([i64::MAX, i64::MIN].map(bucket), [494, 497]);
}

#[test]
fn the_metrics_count_ties_as_half_and_stay_finite() {
    let ids = [0; FEATURES];
    let impressions = [true, false, true, false].map(|clicked| Impression { clicked, ids });
    let metrics = Metrics::new(&[0.0, 0.0, -1000.0, -2000.0], &impressions);
    assert_eq!(metrics.auc, Some(2.5 / 4.0));
    assert!((metrics.log_loss - (1000.0 + 4f64.ln()) / 4.0).abs() < 1e-9);
}
