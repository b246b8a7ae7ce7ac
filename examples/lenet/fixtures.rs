//! Small files for the tests.

use std::fmt::Debug;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::mnist::SIDE;

/// An IDX file of unsigned bytes, whether or not the elements fit the shape.
pub fn idx(shape: &[u32], elements: &[u8]) -> Vec<u8> {
    let mut file = vec![0, 0, 8, shape.len() as u8];
    file.extend(shape.iter().flat_map(|size| size.to_be_bytes()));
    file.extend(elements);
    file
}

/// An IDX file of images, each of one shade.
pub fn images(shades: &[u8]) -> Vec<u8> {
    let pixels: Vec<u8> = shades.iter().flat_map(|&shade| [shade; SIDE * SIDE]).collect();
    idx(&[shades.len() as u32, SIDE as u32, SIDE as u32], &pixels)
}

/// Three training digits and two test digits, in the order of [`FILES`](crate::mnist::FILES).
pub fn tiny_mnist() -> [Vec<u8>; 4] {
    [images(&[10, 20, 30]), idx(&[3], &[1, 2, 3]), images(&[40, 50]), idx(&[2], &[4, 5])]
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
pub fn assert_fails_with(result: anyhow::Result<impl Debug>, phrases: &[&str]) {
    let message = format!("{:#}", result.unwrap_err());
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in {message:?}");
    }
}
