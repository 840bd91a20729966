//! The hostPath decision, and the two parsers that feed it.

#![allow(clippy::unwrap_used, reason = "test helpers")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use runtime_spec::hostpath::annotation;
use runtime_spec::hostpath::birth::{Claim, Directory, Evidence, Inode, Stage, Window};
use runtime_spec::hostpath::{Found, Missing, Origin, Pattern, Pod, Policy, Type, Verdict, Volume};
use runtime_spec::settings::{self, Settings};

fn annotations(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect()
}

fn annotated(text: &str) -> Result<Vec<Volume>, String> {
    Pod(&annotations(&[(annotation::KEY, text)])).annotated().map_err(|error| error.to_string())
}

fn settings(text: impl AsRef<[u8]>) -> Result<Settings, String> {
    Settings::parse(text.as_ref()).map_err(|error| error.to_string())
}

#[test]
fn each_mode_decides_what_becomes_of_a_directory_that_containerd_made() {
    use Verdict::{Mount, Undo, Warn};
    let (ordinary, fixed) =
        (annotations(&[]), annotations(&[("kubernetes.io/config.source", "file")]));
    let cases = [
        (&ordinary, None),
        (&fixed, None),
        (&ordinary, Some(Type::Any)),
        (&ordinary, Some(Type::File)),
        (&fixed, Some(Type::DirectoryOrCreate)),
    ];
    for (missing, verdicts) in [
        (Missing::Refuse, [Undo, Undo, Undo, Undo, Mount]),
        (Missing::Static, [Warn, Undo, Undo, Undo, Mount]),
        (Missing::Warn, [Warn, Warn, Warn, Undo, Mount]),
        (Missing::Allow, [Mount, Mount, Mount, Undo, Mount]),
    ] {
        let policy = Policy { missing, ..Policy::default() };
        let judge = |origin| {
            cases.map(|(pod, expected)| policy.judge(Pod(pod), expected, Found::Directory, origin))
        };
        let waits = judge(Origin::Undecided) == [Verdict::Absent; 5];
        assert_eq!(waits, matches!(missing, Missing::Refuse | Missing::Static));
        assert_eq!(judge(Origin::MadeForThis), verdicts, "{missing:?}");
        assert!(
            !judge(Origin::MadeForAnother).contains(&Undo) && !judge(Origin::Host).contains(&Undo)
        );
    }
}

#[test]
fn the_first_rule_comes_before_the_annotation_and_symlinks_do_not_hide_either() {
    let rules = "[[hostpath.rule]]\npath = '/var/run/a/*'\ntype = 'Socket'\n[[hostpath.rule]]\npath = '/run/a/**'\ntype = ''";
    let policy = settings(rules).unwrap().hostpath;
    let entries = annotated("/run/a/x=DirectoryOrCreate, /var/run/b=File").unwrap();
    let resolve = |path: &Path| {
        path.strip_prefix("/var/run").map_or(path.into(), |rest| Path::new("/run").join(rest))
    };
    let expected = ["/run/a/x", "/run/a/x/y", "/run/b/", "/run/c"]
        .map(|path| policy.expected(Pod(&annotations(&[])), path.as_ref(), &entries, resolve));
    assert_eq!(expected, [Some(Type::Socket), Some(Type::Any), Some(Type::File), None]);
}

#[test]
fn only_a_birth_inside_the_window_counts() {
    let at = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
    let first = Inode { device: 1, number: 50 };
    let window = Window { opened: at(2), closed: at(3), first: Some(first) };
    let saw = |born: Option<u64>, device, number| {
        let (born, inode) = (born.map(at), Inode { device, number });
        window.saw_birth_of(&Directory { born, modified: at(2), inode, uid: 0, mode: 0o755 })
    };
    let seen = [Some(1), Some(2), Some(3), Some(4), None].map(|born| saw(born, 2, 1));
    assert_eq!(seen, [false, true, true, false, false]);
    assert_eq!([49, 51].map(|number| saw(Some(2), 1, number)), [false, true]);
}

#[test]
fn nothing_that_a_container_mounts_or_a_gate_has_seen_can_go() {
    use Claim::*;
    for (witness, before_the_pod, after_it) in [
        (Stage::Created, Contested, Unstarted),
        (Stage::Starting, Contested, Contested),
        (Stage::Failed, Hosts, Ours),
        (Stage::Exited, Hosts, Hosts),
    ] {
        for (is_newer_than_pod, expected) in [(false, before_the_pod), (true, after_it)] {
            let plain =
                Evidence { witnesses: vec![witness], is_newer_than_pod, ..Evidence::default() };
            let ours = Evidence { is_ours: true, ..plain.clone() };
            assert_eq!([plain.claim(), ours.claim()], [expected, Ours]);
            let claims = |change: fn(Evidence) -> Evidence| {
                [&plain, &ours].map(|it| change(it.clone()).claim())
            };
            assert_eq!(claims(|it| Evidence { is_mounted: true, ..it }), [Hosts, Mounted]);
            assert_eq!(claims(|it| Evidence { was_seen: true, ..it }), [Hosts, Hosts]);
        }
    }
}

#[test]
fn settings_as_people_save_them_read_like_clean_ones() {
    let clean = "[hostpath]\nmissing = \"static\"\nwait = \"1m10s\"\n[[hostpath.rule]]\npath = \"/a/*\"\ntype = \"FileOrCreate\"\n[teardown]\nabandon_after = \"never\"\n";
    let messy = "\u{feff}[ hostpath ] \r\n\tmissing=' Static'\r\nwait = '70 S' # ok\r\n[[hostpath.rule]]\r\npath = ' /a//*/ '\r\ntype = 'fileorcreate '\r\n[teardown]\r\nabandon_after = 'Never'";
    let parsed = settings(clean).unwrap();
    assert_eq!((parsed.hostpath.wait.as_secs(), parsed.teardown.abandon_after), (70, None));
    assert_eq!(settings(messy).unwrap(), parsed);
    assert_eq!(settings("").unwrap(), Settings::default());
}

#[test]
fn a_duration_is_read_as_go_writes_it() {
    for (text, milliseconds) in [
        ("0", 0),
        ("0s", 0),
        ("500ms", 500),
        ("1.5s", 1500),
        (".5s", 500),
        ("1.s", 1000),
        ("1M30S", 90_000),
        ("0.5h", 1_800_000),
    ] {
        let parsed = settings(format!("teardown.abandon_after = '{text}'")).unwrap();
        assert_eq!(
            parsed.teardown.abandon_after,
            Some(Duration::from_millis(milliseconds)),
            "{text}"
        );
    }
    for text in
        ["", "10", "-1s", "s", "9000h", "99999999999999999999999h", "18446744073709551615s1000ms"]
    {
        assert!(settings(format!("teardown.abandon_after = '{text}'")).is_err(), "{text}");
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_what_would_be_right() {
    for (text, message) in [
        (
            "[hostpath]\nMissing = 'warn'",
            "line 2: unknown field `Missing`, expected one of `missing`, `wait`, ",
        ),
        ("\n\n[hostpaths]", "line 3: unknown field `hostpaths`, expected `hostpath` or `teardown`"),
        (
            "[hostpath]\nmissing = 'deny'",
            "line 2: unknown mode \"deny\"; the modes are refuse, static, warn and allow",
        ),
        ("[hostpath]\nwait = 10", "line 2: expected a duration in quotes"),
        ("[hostpath]\nwait = '2m'", "line 2: wait is at most 80s"),
        (
            "[[hostpath.rule]]\npath = '/a'\ntype = 'Dir'",
            "line 3: unknown type \"Dir\"; the types are File, FileOrCreate",
        ),
        ("[[hostpath.rule]]\npath = 'a'\ntype = ''", "line 2: the path \"a\" is not absolute"),
        ("[[hostpath.rule]]\npath = '/a'", "line 1: missing field `type`"),
        (&"#".repeat(settings::MAX_BYTES + 1), "the file: is larger than the limit of 64 KiB"),
    ] {
        let error = settings(text).unwrap_err();
        assert!(error.starts_with(message), "{error}");
    }
    assert_eq!(
        settings(b"\xff\xfe[\0").unwrap_err(),
        "line 1: this is not UTF-8; save the file as UTF-8"
    );
    for (text, cause) in [
        ("/a", "\"/a\" is not PATH=TYPE"),
        ("/a=Fiel", "unknown type \"Fiel\"; the types are File"),
        ("/a/../b=File", "contains \"..\""),
        ("/a=File,/a/=Socket", "cannot be both File and Socket"),
        (&"/a=,".repeat(annotation::MAX_ENTRIES + 1), "more than the limit of 256 entries"),
        (&" ".repeat(annotation::MAX_BYTES + 1), "larger than the limit of 32 KiB"),
    ] {
        let error = annotated(text).unwrap_err();
        assert!(error.contains(annotation::KEY) && error.contains(cause), "{error}");
    }
}

/// Tries every reading in turn.
fn plain_glob(pattern: &str, text: &str, at_start: bool) -> bool {
    let tails = || (0..=text.len()).map(|index| text.split_at(index));
    if let Some(rest) = pattern.strip_prefix("**/").filter(|_| at_start) {
        tails().any(|(head, tail)| {
            (head.is_empty() || head.ends_with('/')) && plain_glob(rest, tail, true)
        })
    } else if let Some(rest) = pattern.strip_prefix("**") {
        tails().any(|(_, tail)| plain_glob(rest, tail, false))
    } else if let Some(rest) = pattern.strip_prefix('*') {
        tails().any(|(head, tail)| !head.contains('/') && plain_glob(rest, tail, false))
    } else if pattern.is_empty() {
        text.is_empty()
    } else {
        text.starts_with(&pattern[..1])
            && plain_glob(&pattern[1..], &text[1..], pattern.starts_with('/'))
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_pattern_agrees_with_a_plain_model(pattern in "(/[ab*]{1,3}){1,3}", paths in vec("(/[ab]{1,2}){1,4}", 30)) {
        let compiled = Pattern::try_from(pattern.clone()).unwrap();
        for path in paths {
            prop_assert_eq!(compiled.matches(path.as_ref()), plain_glob(&pattern, &path, false), "{}", path);
        }
    }

    #[test]
    fn an_annotation_reads_the_same_however_it_is_typed(
        entries in vec(("[a-z =.]{0,5}", select(Type::NAMED.to_vec()), "/{0,2}[ \t]{0,2}", "( ?(,|\n|\r\n) ?){1,2}", any::<bool>()), 0..8),
        start in "\u{feff}? ?",
    ) {
        let (mut text, mut expected) = (start, Vec::new());
        for (index, (name, kind, padding, separator, shouts)) in entries.into_iter().enumerate() {
            let word = if shouts { format!("{kind:?}").to_uppercase() } else { format!("{kind:?}") };
            text += &format!("/x{name}{index}{padding}= {word}{separator}");
            expected.push(Volume { path: PathBuf::from(format!("/x{name}{index}")), expected: kind, is_late: false });
        }
        prop_assert_eq!(annotated(&text), Ok(expected));
    }

    #[test]
    fn any_text_is_read_or_refused_in_one_line(noise: String, value in "[0-9.mshé ]{0,30}|[/*=,.a\\\\n]{0,9}", place in 0..5_usize) {
        let keys = ["hostpath.wait", "hostpath.missing", "teardown.abandon_after", "[[hostpath.rule]]\ntype = ''\npath", &noise];
        let errors = [settings(format!("{} = \"{value}\"", keys[place])).err(), annotated(&(value + &noise)).err()];
        prop_assert!(errors.iter().flatten().all(|error| !error.contains('\n')), "{errors:?}");
    }
}

#[test]
fn the_last_file_to_set_a_key_decides_it() {
    let mut layers = runtime_spec::settings::Layers::default();
    layers.add(b"[hostpath]\nmissing = 'static'\nwait = '1s'").unwrap();
    layers.add(b"hostpath.wait = '2s'\nteardown.abandon_after = 'never'").unwrap();
    assert!(layers.sets("hostpath", "missing") && !layers.sets("hostpath", "rule"));
    let whole = b"hostpath = { missing = 'static', wait = '2s' }\nteardown.abandon_after = 'never'";
    assert_eq!(layers.settings().unwrap(), Settings::parse(whole).unwrap());
}
