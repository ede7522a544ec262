use std::cell::Cell;
use std::thread;

use super::*;
use crate::channels::{Channels, on_ranks};
use crate::ratings::{Rating, id_of};

/// The report of a run, or of one rank of it, that a signal stops after so many `steps`.
fn report_on(world: Option<&mut Channels>, arguments: &str, steps: usize) -> Result<String> {
    let settings =
        Settings::parse_from(format!("recommend --dim 4 {arguments}").split_whitespace());
    let pool = ThreadPoolBuilder::new().num_threads(settings.threads.map_or(0, usize::from));
    pool.build()?.install(|| {
        let (mut report, left) = (Vec::new(), Cell::new(steps));
        let caught = || (left.replace(left.get() - 1) == 1).then_some(2);
        let world = world.map(|world| world as &mut dyn Transport);
        run(
            &settings,
            world,
            &ProgressBar::hidden(),
            &mut report,
            || Ok(caught),
        )?;
        Ok(String::from_utf8(report)?)
    })
}

fn report_of(arguments: &str, steps: usize) -> Result<String> {
    report_on(None, arguments, steps)
}

/// What follows `label` in the report of a run with these arguments.
fn reported<const N: usize>(arguments: &str, labels: [&str; N]) -> [String; N] {
    let report = report_of(arguments, usize::MAX).unwrap();
    labels.map(|label| {
        report
            .lines()
            .find_map(|line| line.strip_prefix(label))
            .unwrap()
            .into()
    })
}

#[test]
fn it_learns_the_same_with_any_number_of_workers() {
    let errors = [1, 32].map(|workers| {
        let [error] = reported(
            &format!("--epochs 6 --lr 0.3 --workers {workers}"),
            ["rmse: "],
        );
        error.parse::<f64>().unwrap()
    });
    // The ratings' own deviation is above 1.1.
    assert!(
        errors[0] < 0.6 && (errors[0] - errors[1]).abs() < 0.001,
        "{errors:?}"
    );
}

#[test]
fn the_digest_follows_the_seed_and_not_the_threads() {
    let digest = |arguments: &str| {
        reported(
            &format!("--epochs 1 --batch 6000 {arguments}"),
            ["digest: "],
        )
    };
    let [one, two, five, other] =
        ["--threads 1", "--threads 2", "--threads 5", "--seed 2"].map(digest);
    assert_eq!([&two, &five], [&one; 2]);
    assert_ne!(other, one);
}

#[test]
fn a_stopped_run_resumes_to_the_same_digest_and_a_follower_ends_on_it() {
    let (folder, run) = (tempfile::tempdir().unwrap(), "--epochs 3 --batch 6000");
    let [saving, following] =
        ["checkpoint", "follow"].map(|flag| format!("{run} --{flag} {}", folder.path().display()));
    let unbroken = reported(run, ["digest: ", "rmse: "]);

    let follower = thread::spawn(move || reported(&following, ["digest: ", "rmse: "]));
    assert!(
        report_of(&saving, 1)
            .unwrap()
            .ends_with("stopped and saved at step 1\n")
    );
    assert!(
        report_of(&saving, 3)
            .unwrap()
            .ends_with("stopped and saved at step 4\n")
    );
    let [step, resumed @ ..] = reported(&saving, ["resuming at step ", "digest: ", "rmse: "]);
    assert_eq!((&*step, &resumed), ("4", &unbroken));
    assert_eq!(follower.join().unwrap(), unbroken);
    assert_eq!(
        reported(&saving, ["digest: ", "rmse: "]),
        unbroken,
        "a run that has ended"
    );

    for flag in ["checkpoint", "follow"] {
        let other = report_of(
            &format!("{run} --lr 0.2 --{flag} {}", folder.path().display()),
            1,
        );
        let said = format!("{:#}", other.unwrap_err());
        assert!(said.contains("--lr: 0.1 in the folder, 0.2 now"), "{said}");
    }
}

#[test]
fn a_run_that_one_of_three_ranks_stops_ends_on_two_as_one_process_does() {
    let (folder, run) = (tempfile::tempdir().unwrap(), "--epochs 2 --batch 6000");
    let saving = format!("{run} --checkpoint {}", folder.path().display());
    let stopped = on_ranks(3, |world| {
        let steps = if world.rank() == 2 { 3 } else { usize::MAX };
        report_on(Some(world), &saving, steps).unwrap()
    });
    assert!(
        stopped[0].ends_with("stopped and saved at step 3\n"),
        "{stopped:?}"
    );
    let resumed = on_ranks(2, |world| {
        report_on(Some(world), &saving, usize::MAX).unwrap()
    });
    let ending = |report: &str| Vec::from_iter(report.lines().rev().take(3).map(String::from));
    assert!(resumed[0].contains("resuming at step 3\n"));
    assert_eq!(
        ending(&resumed[0]),
        ending(&report_of(run, usize::MAX).unwrap())
    );

    on_ranks(2, |world| {
        let flags = format!("--batch {}", 5 + world.rank());
        let said = report_on(Some(world), &flags, 1).unwrap_err().to_string();
        assert!(
            said.contains("rank 1 has --batch 6, and rank 0 has 5"),
            "{said}"
        );
    });
}

fn rating(user: u64, item: u64, value: f32) -> Rating {
    Rating { user, item, value }
}

#[test]
fn files_as_people_have_them_read_alike() {
    let files = [
        "196\t242\t3\t881250949\n7\t18446744073709551615\t4.5\t891717742\n",
        "196::242::3::881250949\n7::18446744073709551615::4.5::891717742",
        "userId,movieId,rating,timestamp\r\n196,242,3.0,1\r\n7,18446744073709551615,4.5,2\r\n",
        "user_id:token\titem_id:token\trating:float\n196\t242\t3\n7\t18446744073709551615\t4.5\n",
        ",Movie title,movie_id,user_rating,user\n0,\"Kolya, The\",242,3,196\n1,x,18446744073709551615,4.5,7\n",
        "\n\"User-ID\";\"ISBN\";\"Book-Rating\"\n196; 242; 3\n;;\n\n7;18446744073709551615;4,5;\n",
        "name|votes|user_id|item|rating\na,b,c|0|196|242|3\nd|0|7|18446744073709551615|4.5\n",
        "196  242 3\r7 18446744073709551615   4.5\r",
        "196,242,3,881250949,\r7,18446744073709551615,4.5,891717742,\r",
        "196\t\t242\t\t3.000\n7\t\t18446744073709551615\t\t4.500\n",
        "# item user rating\n242 196 3\n18446744073709551615 7 4.5\n",
        "Ratings for March\n\nuser,item,rating\n196,242,3\n7,18446744073709551615,4.5\n",
        "user_id,item_category_id,item_id,rating\n196,0,242,3\n7,1,18446744073709551615,4.5\n",
        "user,item,rating,review\n196,242,3,\"Runs \"\"small\"\".\nI tried 8, 9, 10\"\n7,18446744073709551615,4.5,5\" long\n",
    ];
    for file in files {
        let ratings = Ratings::parse(file.as_bytes(), None).expect(file);
        assert_eq!(
            ratings.all,
            [rating(196, 242, 3.0), rating(7, u64::MAX, 4.5)],
            "{file}"
        );
    }
}

#[test]
fn a_byte_order_mark_gives_the_encoding() {
    let (text, file) = (
        "\u{feff}Zoë,007,5\n",
        tempfile::NamedTempFile::new().unwrap(),
    );
    for bytes in [
        text.into(),
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    ] {
        std::fs::write(&file, bytes).unwrap();
        let ratings = Ratings::read(file.path(), None).unwrap();
        assert_eq!(
            ratings.all,
            [rating(id_of("Zoë".as_bytes()), id_of(b"007"), 5.0)]
        );
    }
}

#[test]
fn text_ids_stay_apart_and_columns_can_be_chosen() {
    let ratings = Ratings::parse(
        b"5::a:b::7\n4::a:c::007\n3::caf\xe9::+7\n2::caf\xe8::7",
        Some([1, 2, 0]),
    )
    .unwrap();
    assert_eq!((ratings.users.len(), ratings.items.len()), (4, 3));
    assert_eq!(ratings.all[0], rating(id_of(b"a:b"), 7, 5.0));
}

#[test]
fn columns_that_are_in_doubt_have_to_be_chosen() {
    let files = [
        (
            "book_id,average_rating,user_id,user_rating\n242,3.9,196,3\n",
            [2, 0, 3],
        ),
        ("user,item,rating,my_rating\n196,242,3.9,3\n", [0, 1, 3]),
        ("user,item,average_rating,y\n196,242,3.9,3\n", [0, 1, 3]),
        (
            "user_id,item_category_id,sku,rating\n196,1,242,3\n",
            [0, 2, 3],
        ),
        ("user,item,timestamp,y\n196,242,881250949,3\n", [0, 1, 3]),
        ("id,uid,iid,y\n1,196,242,3\n", [1, 2, 3]),
        ("what,who,grade\n242,196,3\n", [1, 0, 2]),
        ("1,196,242,3\n", [1, 2, 3]),
        ("196,242,881250949,3\n", [0, 1, 3]),
    ];
    for (file, columns) in files {
        let said = format!(
            "{:#}",
            Ratings::parse(file.as_bytes(), None).err().expect(file)
        );
        assert!(said.ends_with("with --columns"), "{file:?} gave {said}");
        let ratings = Ratings::parse(file.as_bytes(), Some(columns)).unwrap();
        assert_eq!(ratings.all, [rating(196, 242, 3.0)], "{file}");
    }
}

#[test]
fn a_pivot_table_is_refused() {
    for file in [
        "userId,101,102\n1,5,0\n",
        "userId,101,102,103,104\n1,5,0,3,0\n",
        ",101,102,103\n1,5,0,3\n",
        "user,Alien,Heat\n1,5,0\n",
    ] {
        let said = format!(
            "{:#}",
            Ratings::parse(file.as_bytes(), None).err().expect(file)
        );
        assert!(
            said.contains("if each row is one rating"),
            "{file:?} gave {said}"
        );
    }
}

#[test]
fn lines_that_quotes_join_are_reported() {
    let file = b"user,item,rating,review\n1,2,3,fine\n1,3,3,\"odd\n4,5,1,size 12\"\n";
    let said = Ratings::parse(file, None).unwrap().to_string();
    assert!(said.ends_with("into one row, first at line 3"), "{said}");
}

#[test]
fn a_bad_row_is_refused_with_its_line() {
    let refusals = [
        (
            "1,2,3\r\n\r\n\r\n4,5,six\r\n",
            "line 4: the rating \"six\" is not a finite number",
        ),
        (
            "1,2,x\n4,5,6\n",
            "line 1: the rating \"x\" is not a finite number",
        ),
        (
            "user,item,rating,review\n1,2,3,\"good,\nbad, ugly, long\"\n4,5,NaN,\n",
            "line 4: the rating \"NaN\" is not a finite number",
        ),
        ("1\t2\t3\n\t5\t1\n", "line 2: the user is missing"),
        (
            "1,2,3\n4,5\n",
            "line 2: it has 2 columns, and the first row has 3",
        ),
        (
            "1,2,3\n4,5,3,5\n",
            "line 2: it has 4 columns, and the first row has 3",
        ),
        (
            "\nRatings\n1,2,3\n",
            "line 2: expected a user, an item and a rating",
        ),
        (
            "0,1,2\n4,5,3\n",
            "line 1: [\"0\", \"1\", \"2\"] may be a rating, or pandas's header",
        ),
        (
            "{\"rating\": 3, \"user_id\": 1, \"asin\": \"B01\"}\n",
            "it looks like JSON",
        ),
        (
            "user,item\n1,2\n",
            "line 1: expected a user, an item and a rating",
        ),
        (
            "1,2,\n4,5,3\n",
            "line 1: expected a user, an item and a rating",
        ),
        ("1\t\t3\t4\n4\t5\t3\t4\n", "line 2: it has 4 columns"),
        (
            "1,2,3,\"fine\n4,5,1,ok\n6,7,1,\"bad\n",
            "line 1: a quote is not closed",
        ),
        (
            "1,2,3,\"fine\r4,5,1,\"so, so\"\r",
            "line 1: a quote is not closed",
        ),
        (
            "1,2,3,881250949\n4,5,881250950\n",
            "line 2: it has 3 columns, and the first row has 4",
        ),
        (
            "1\t2\t3\t\"fine\n4\t5\t1\tbad\n",
            "line 1: a quote is not closed",
        ),
        (
            "1,\"2,3\n4,5\",1\n",
            "line 1: the item has a tab or a line break",
        ),
        (
            "1\t2\t3\t881,250,941\n4\t5\t3\t881,250,942\n",
            "line 1: the user has a tab",
        ),
        (
            "1,2,400\n4,5,\"1,200\"\n",
            "line 2: the comma in the rating \"1,200\" may mark",
        ),
        (
            "u1,i1,NA\nu2,i2,3\n",
            "line 1: [\"u1\", \"i1\", \"NA\"] leaves doubt",
        ),
        (
            "1,2,3\n\u{feff}4,5,1\n",
            "line 2: it starts with a byte order mark",
        ),
        ("1\0,\0", "it is not plain text"),
        (" \n", "it is empty"),
    ];
    for (file, expected) in refusals {
        let error = format!(
            "{:#}",
            Ratings::parse(file.as_bytes(), None).err().expect(file)
        );
        assert!(error.starts_with(expected), "{file:?} gave {error}");
    }
}
