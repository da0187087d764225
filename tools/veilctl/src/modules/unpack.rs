//! A module is signed first and compressed afterwards, and the service sees it unpacked.

use std::io::Read;

use anyhow::{Result, anyhow};
use veil_module::MAX_FILE_SIZE;
use veil_module::signature::{Compressor, compressor};

/// Stops once the module is too large for the service.
pub fn unpack(file: Vec<u8>) -> Result<Vec<u8>> {
    let Some(compressor) = compressor(&file) else {
        return Ok(file);
    };
    let unpack = || -> Result<_> {
        let reader: Box<dyn Read> = match compressor {
            Compressor::Gzip => Box::new(flate2::read::GzDecoder::new(&file[..])),
            Compressor::Xz => Box::new(lzma_rust2::XzReader::new(&file[..], true)),
            Compressor::Zstd => Box::new(ruzstd::decoding::StreamingDecoder::new(&file[..])?),
        };
        let mut module = Vec::new();
        reader
            .take(MAX_FILE_SIZE as u64 + 1)
            .read_to_end(&mut module)?;
        Ok(module)
    };
    unpack().map_err(|error| anyhow!("its {compressor} data is damaged: {}", error.root_cause()))
}
