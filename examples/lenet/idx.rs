//! IDX, the format of MNIST: two zero bytes, the element type, the rank, each size as a big-endian
//! `u32`, and the elements.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const MAX_GZIP_LAYERS: usize = 2;
const UNSIGNED_BYTE: u8 = 0x08;

/// A row-major array of unsigned bytes.
#[derive(Debug, PartialEq)]
pub struct Array<const RANK: usize> {
    pub shape: [usize; RANK],
    pub elements: Vec<u8>,
}

/// Unpacks `source` if it is gzipped. Its contents decide, as a browser may save a `.gz` file
/// unpacked, or packed a second time.
pub fn unpacked<'a>(source: impl BufRead + 'a) -> Result<Box<dyn BufRead + 'a>> {
    let mut source: Box<dyn BufRead> = Box::new(source);
    for _ in 0..MAX_GZIP_LAYERS {
        if source.fill_buf().map_err(explain)?.starts_with(&GZIP_MAGIC) {
            source = Box::new(BufReader::new(MultiGzDecoder::new(source)));
        }
    }
    Ok(source)
}

/// Reads a whole file, gzipped or not.
pub fn read<const RANK: usize>(source: impl BufRead) -> Result<Array<RANK>> {
    let mut source = unpacked(source)?;
    let shape = read_header(&mut source)?;
    let length = shape
        .iter()
        .try_fold(1_usize, |length, &size| length.checked_mul(size))
        .with_context(|| format!("its header gives the impossible shape {shape:?}"))?;

    // Asking for one byte more finds excess data, and makes gzip verify its checksum.
    let elements = read_up_to(&mut source, length.saturating_add(1))?;
    ensure!(
        elements.len() >= length,
        "it is cut short: the shape {shape:?} needs {length} bytes, and it has {}",
        elements.len()
    );
    ensure!(elements.len() == length, "it has more than the {length} bytes of the shape {shape:?}");
    Ok(Array { shape, elements })
}

fn read_header<const RANK: usize>(source: &mut impl Read) -> Result<[usize; RANK]> {
    let length = 4 + 4 * RANK;
    let header = read_up_to(source, length)?;
    match header[..] {
        [] => bail!("it is empty"),
        [0, 0, UNSIGNED_BYTE, rank, ..] => {
            ensure!(usize::from(rank) == RANK, "expected an array of rank {RANK}, got rank {rank}");
        }
        [0, 0, kind, _, ..] => bail!("expected unsigned bytes (IDX type 0x08), got {kind:#04x}"),
        [0] | [0, 0, ..] => {}
        _ => bail!("it is not an IDX file: it starts with \"{}\"", header.escape_ascii()),
    }
    ensure!(header.len() == length, "it is cut short, inside its header");
    let (sizes, _) = header[4..].as_chunks();
    Ok(std::array::from_fn(|axis| u32::from_be_bytes(sizes[axis]) as usize))
}

/// Allocates as bytes arrive, so that a damaged header cannot ask for a huge buffer.
fn read_up_to(source: &mut impl Read, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64).read_to_end(&mut bytes).map_err(explain)?;
    Ok(bytes)
}

fn explain(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => anyhow!("it is cut short: its gzip stream ends early"),
        ErrorKind::InvalidInput | ErrorKind::InvalidData => anyhow!("it is damaged: {error}"),
        _ => error.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fixtures::{assert_fails_with, gzip, idx};

    #[test]
    fn reads_plain_and_gzipped_files_alike() {
        let plain = [0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, 1, 2, 3, 4, 5, 6];
        let two_members = [gzip(&plain[..7]), gzip(&plain[7..])].concat();
        let expected = Array { shape: [2, 3], elements: vec![1, 2, 3, 4, 5, 6] };
        for file in [&plain[..], &gzip(&plain), &gzip(&gzip(&plain)), &two_members] {
            assert_eq!(read(file).unwrap(), expected);
        }
    }

    #[test]
    fn a_file_cut_anywhere_is_reported_as_cut() {
        let plain = idx(&[2, 3], &[1, 2, 3, 4, 5, 6]);
        for file in [gzip(&plain), plain] {
            for length in GZIP_MAGIC.len()..file.len() {
                assert_fails_with(read::<2>(&file[..length]), &["cut short"]);
            }
        }
    }

    #[test]
    fn says_what_is_wrong() {
        let mut bad_checksum = gzip(&idx(&[1, 1, 1], &[7]));
        let checksum = bad_checksum.len() - 8;
        bad_checksum[checksum] ^= 1;
        for (file, reason) in [
            (vec![], "empty"),
            (b"<!DOCTYPE html>".to_vec(), "not an IDX file: it starts with \"<!DOCTYPE html>\""),
            (vec![0, 0, 0x0d, 3], "expected unsigned bytes (IDX type 0x08), got 0x0d"),
            (idx(&[2], &[1, 2]), "expected an array of rank 3, got rank 1"),
            (idx(&[1, 1, 2], &[1, 2, 3]), "more than the 2 bytes"),
            (idx(&[u32::MAX; 3], &[]), "impossible shape"),
            (idx(&[u32::MAX, 28, 28], &[0]), "needs 3367254359280 bytes, and it has 1"),
            (bad_checksum, "damaged"),
        ] {
            assert_fails_with(read::<3>(&file[..]), &[reason]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_gzip_file_is_never_misread(
            elements in prop::collection::vec(any::<u8>(), 1..200),
            position in any::<prop::sample::Index>(),
            flipped_bits in 1..=u8::MAX,
        ) {
            let mut file = gzip(&idx(&[elements.len() as u32], &elements));
            *position.get_mut(&mut file) ^= flipped_bits;
            // Some bytes of a gzip header, such as its date, carry no data.
            if let Ok(array) = read::<1>(&file[..]) {
                prop_assert_eq!(array.elements, elements);
            }
        }
    }
}
