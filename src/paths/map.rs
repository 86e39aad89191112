//! The order of paths, and maps in which the most specific path wins.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::Path;

use super::{RealPath, bytes, is_tidy};

/// How many bytes the two start with alike.
fn shared_length(a: &[u8], b: &[u8]) -> usize {
    let mut same = 0;
    while let (Some(a), Some(b)) = (a[same..].first_chunk(), b[same..].first_chunk()) {
        match u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b) {
            0 => same += 8,
            unlike => return same + unlike.trailing_zeros() as usize / 8,
        }
    }
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}

/// The order of `Path` for tidy paths: that of their bytes, with the slash first.
fn compare(a: &[u8], b: &[u8]) -> Ordering {
    let rank = |byte: &u8| if *byte == b'/' { 0 } else { u16::from(*byte) + 1 };
    let same = shared_length(a, b);
    a.get(same).map(rank).cmp(&b.get(same).map(rank))
}

/// What a [`PathMap`] can be searched by without making a path.
trait Key {
    fn key(&self) -> &[u8];
}

impl Key for RealPath {
    fn key(&self) -> &[u8] {
        bytes(&self.0)
    }
}

impl Key for &[u8] {
    fn key(&self) -> &[u8] {
        self
    }
}

macro_rules! ordered_by_key {
    ($($type:ty),*) => {$(
        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                compare(self.key(), other.key())
            }
        }
    )*};
}
ordered_by_key!(RealPath, dyn Key + '_);

impl PartialEq for dyn Key + '_ {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for dyn Key + '_ {}

impl<'a> Borrow<dyn Key + 'a> for RealPath {
    fn borrow(&self) -> &(dyn Key + 'a) {
        self
    }
}

impl Borrow<Path> for RealPath {
    fn borrow(&self) -> &Path {
        &self.0
    }
}

/// Sorted by component, so a directory is followed directly by everything below it.
pub type PathMap<T> = BTreeMap<RealPath, T>;

pub trait Tree<T> {
    /// The most specific entry at or above `path`.
    fn covering(&self, path: &Path) -> Option<(&RealPath, &T)>;

    /// The entries at or below `path`.
    fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a RealPath, &'a T)>
    where
        T: 'a;
}

impl<T> Tree<T> for PathMap<T> {
    fn covering(&self, path: &Path) -> Option<(&RealPath, &T)> {
        let mut rest = bytes(path);
        if !is_tidy(rest) || !rest.starts_with(b"/") {
            return path.ancestors().find_map(|ancestor| self.get_key_value(ancestor));
        }
        // The entry that sorts just before a path is within every one that is above that path.
        loop {
            let up_to_rest = (Bound::Unbounded, Bound::Included(&rest as &dyn Key));
            let (before, value) = self.range::<dyn Key, _>(up_to_rest).next_back()?;
            let same = shared_length(before.key(), rest);
            if same == before.key().len() && (same == 1 || matches!(rest.get(same), None | Some(b'/'))) {
                return Some((before, value));
            }
            rest = &rest[..rest[..same].iter().rposition(|&byte| byte == b'/')?.max(1)];
        }
    }

    fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a RealPath, &'a T)>
    where
        T: 'a,
    {
        self.range(RealPath::new(path)..).take_while(move |(key, _)| key.starts_with(path))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::text::seeded())]

        #[test]
        fn any_text_gives_a_path_that_compares_as_the_standard_library_says(texts in prop::array::uniform2("(/a-long-name)?[/.a!é]{0,9}")) {
            let [a, b] = texts.each_ref().map(RealPath::new);
            let packed = postcard::to_stdvec(&a).unwrap();
            prop_assert_eq!(&packed, &postcard::to_stdvec(a.as_os_str()).unwrap());
            prop_assert_eq!(postcard::from_bytes(&packed), Ok(a.clone()));
            prop_assert_eq!(a.cmp(&b), a.0.cmp(&b.0));
            let untidy = format!("/{}", texts[1]);
            prop_assert_eq!(a.starts_with(&b), a.0.starts_with(&b.0));
            prop_assert_eq!(a.starts_with(&untidy), a.0.starts_with(&untidy));
            prop_assert_eq!(PathMap::from([(a.clone(), ())]).covering(untidy.as_ref()).is_some(), Path::new(&untidy).starts_with(&a));
        }

        #[test]
        fn the_covering_entry_is_the_nearest_ancestor(keys in prop::collection::vec("(/(a|a!|aa|b)){0,3}", 0..12), path in "(/(a|a!|aa|b)){1,4}") {
            let map: PathMap<()> = keys.iter().map(|key| (RealPath::new(key), ())).collect();
            let nearest = Path::new(&path).ancestors().find(|above| map.keys().any(|key| **key == **above));
            prop_assert_eq!(map.covering(path.as_ref()).map(|(key, ())| &**key), nearest);
        }
    }

    #[test]
    fn a_name_that_only_shares_letters_is_not_below() {
        let map: PathMap<()> = ["/a", "/a/b", "/a-b", "/a/b/c", "/ab"].map(|p| (RealPath::new(p), ())).into();
        let within: Vec<_> = map.within(Path::new("/a")).map(|(path, _)| path.to_string()).collect();
        assert_eq!(within, ["/a", "/a/b", "/a/b/c"]);
        assert_eq!(map.covering(Path::new("/a/bc")).unwrap().0, &RealPath::new("/a"));
    }

    #[test]
    fn only_normal_paths_are_accepted_from_another_process() {
        for text in ["", "a", "/a/../b", "/a/", "//a", "/a/./b", "/a\0"] {
            assert!(RealPath::from_normal(text.as_bytes()).is_none(), "{text:?}");
        }
        assert!(RealPath::from_normal(b"/a/b").is_some());
    }
}
