//! Finds MNIST's four files, and checks that they belong together.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::idx::{self, Array};

/// An image's height and width.
pub const SIDE: usize = 28;
pub const CLASSES: u8 = 10;

/// The original names, less `.gz`.
pub const FILES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];

const SAMPLE: [&[u8]; 4] = [
    include_bytes!("sample/train-images-idx3-ubyte.gz"),
    include_bytes!("sample/train-labels-idx1-ubyte.gz"),
    include_bytes!("sample/t10k-images-idx3-ubyte.gz"),
    include_bytes!("sample/t10k-labels-idx1-ubyte.gz"),
];

/// At least one image, and a label for each.
#[derive(Debug)]
pub struct Digits {
    /// `[count, SIDE, SIDE]`.
    pub pixels: Vec<u8>,
    pub labels: Vec<u8>,
}

#[derive(Debug)]
pub struct Mnist {
    pub train: Digits,
    pub test: Digits,
}

impl Mnist {
    /// The digits that are built into the program.
    pub fn sample() -> Result<Self> {
        let digits = |images: &[u8], labels: &[u8]| pair(idx::read(images)?, idx::read(labels)?);
        Ok(Self { train: digits(SAMPLE[0], SAMPLE[1])?, test: digits(SAMPLE[2], SAMPLE[3])? })
    }

    pub fn load(root: &Path) -> Result<Self> {
        ensure!(root.is_dir(), "{} is not a folder", root.display());
        let folder = folder_under(root);
        let digits = |images, labels| {
            let (images, labels) = (require(&folder, images)?, require(&folder, labels)?);
            pair(read(&images)?, read(&labels)?).with_context(|| {
                format!("cannot use {} with {}", images.display(), labels.display())
            })
        };
        Ok(Self { train: digits(FILES[0], FILES[1])?, test: digits(FILES[2], FILES[3])? })
    }
}

/// `root` or torchvision's folder under it, whichever holds more of the files. Files from two
/// folders are never mixed, since Fashion-MNIST and others use the same names.
pub fn folder_under(root: &Path) -> PathBuf {
    let missing =
        |folder: &PathBuf| FILES.iter().filter(|name| find(folder, name).is_none()).count();
    let folders = [root.to_owned(), root.join("MNIST/raw"), root.join("raw")];
    folders.into_iter().min_by_key(missing).expect("there are folders")
}

/// The file with the original name `name`, under any of the names that unpacking gives it.
pub fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    let spellings = [name.to_owned(), name.replace("-idx", ".idx")];
    let names = || spellings.iter().flat_map(|name| [name.clone(), format!("{name}.gz")]);
    // Some archivers unpack a file into a folder of its own name.
    let folders = [folder.to_owned(), folder.join(name)];
    let mut paths = folders.iter().flat_map(|folder| names().map(|name| folder.join(name)));
    paths.find(|path| path.is_file())
}

fn require(folder: &Path, name: &str) -> Result<PathBuf> {
    find(folder, name).with_context(|| {
        format!(
            "{} is missing (also tried .gz, .idx for -idx, and MNIST/raw); --download fetches it",
            folder.join(name).display()
        )
    })
}

fn read<const RANK: usize>(path: &Path) -> Result<Array<RANK>> {
    let read = || idx::read(BufReader::new(File::open(path)?));
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn pair(images: Array<3>, labels: Array<1>) -> Result<Digits> {
    let ([count, height, width], [label_count]) = (images.shape, labels.shape);
    ensure!([height, width] == [SIDE; 2], "expected {SIDE}x{SIDE} images, got {height}x{width}");
    ensure!(count == label_count, "there are {count} images and {label_count} labels");
    ensure!(count > 0, "there are no images");
    if let Some(index) = labels.elements.iter().position(|&label| label >= CLASSES) {
        bail!("expected labels from 0 to 9, got {} at index {index}", labels.elements[index]);
    }
    Ok(Digits { pixels: images.elements, labels: labels.elements })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::fixtures::{assert_fails_with, gzip, idx, images, tiny_mnist};

    fn write_tiny_mnist(path_of: impl Fn(&str) -> String, gzipped: bool) -> TempDir {
        let root = TempDir::new().unwrap();
        for (name, file) in FILES.into_iter().zip(tiny_mnist()) {
            let path = root.path().join(path_of(name));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, if gzipped { gzip(&file) } else { file }).unwrap();
        }
        root
    }

    #[test]
    fn the_sample_is_the_start_of_mnist() {
        let Mnist { train, test } = Mnist::sample().unwrap();
        assert_eq!((train.labels.len(), test.labels.len()), (6000, 1000));
        assert_eq!(train.labels[..5], [5, 0, 4, 1, 9]);
        assert_eq!(test.labels[..5], [7, 2, 1, 0, 4]);
    }

    #[test]
    fn finds_the_files_as_people_have_them() {
        for folder in ["", "MNIST/raw/", "raw/", "{name}/"] {
            for (separator, suffix) in
                [("-idx", ""), ("-idx", ".gz"), (".idx", ""), (".idx", ".gz")]
            {
                for gzipped in [false, true] {
                    let path_of = |name: &str| {
                        folder.replace("{name}", name) + &name.replace("-idx", separator) + suffix
                    };
                    let root = write_tiny_mnist(path_of, gzipped);
                    let Mnist { train, test } = Mnist::load(root.path()).unwrap();
                    assert_eq!((train.labels, test.labels), (vec![1, 2, 3], vec![4, 5]));
                    assert_eq!(test.pixels, [[40; SIDE * SIDE], [50; SIDE * SIDE]].concat());
                }
            }
        }
    }

    #[test]
    fn a_stray_file_is_not_mixed_into_a_whole_set() {
        let root = write_tiny_mnist(|name| format!("MNIST/raw/{name}"), false);
        fs::write(root.path().join(FILES[1]), idx(&[3], &[9, 9, 9])).unwrap();
        assert_eq!(Mnist::load(root.path()).unwrap().train.labels, [1, 2, 3]);
    }

    #[test]
    fn names_what_is_missing() {
        for name in FILES {
            let root = write_tiny_mnist(|name| format!("MNIST/raw/{name}"), false);
            fs::remove_file(root.path().join("MNIST/raw").join(name)).unwrap();
            assert_fails_with(Mnist::load(root.path()), &[&format!("MNIST/raw/{name} is missing")]);
            assert_fails_with(Mnist::load(&root.path().join("typo")), &["typo is not a folder"]);
        }
    }

    #[test]
    fn names_the_file_that_is_cut_or_mismatched() {
        for (name, file, reason) in [
            (FILES[0], images(&[1, 2, 3])[..1000].to_vec(), "cut short"),
            (FILES[0], idx(&[3], &[1, 2, 3]), "rank 3, got rank 1"),
            (FILES[1], idx(&[2], &[1, 2]), "3 images and 2 labels"),
            (FILES[2], idx(&[2, 1, 2], &[0; 4]), "expected 28x28 images, got 1x2"),
            (FILES[3], idx(&[2], &[4, 10]), "got 10 at index 1"),
        ] {
            let root = write_tiny_mnist(str::to_owned, false);
            fs::write(root.path().join(name), file).unwrap();
            assert_fails_with(Mnist::load(root.path()), &[name, reason]);
        }
    }

    #[test]
    fn refuses_an_empty_set() {
        let root = write_tiny_mnist(str::to_owned, false);
        fs::write(root.path().join(FILES[2]), images(&[])).unwrap();
        fs::write(root.path().join(FILES[3]), idx(&[0], &[])).unwrap();
        assert_fails_with(Mnist::load(root.path()), &[FILES[2], "no images"]);
    }
}
