//! What a cubin says of itself. It is an ELF file, with a section of records for each kernel.

/// The little-endian number of `bytes` bytes at `at`.
fn number(data: &[u8], at: usize, bytes: usize) -> Option<usize> {
    let digits = data.get(at..)?.get(..bytes)?.iter().rev();
    Some(digits.fold(0, |value, &digit| value << 8 | usize::from(digit)))
}

/// The section headers, and before them the program headers.
fn tables(image: &[u8]) -> Option<[std::slice::Chunks<'_, u8>; 2]> {
    let table = |offset, entry| {
        let (size, count) = (number(image, entry, 2)?, number(image, entry + 2, 2)?);
        Some(image.get(number(image, offset, 8)?..)?.get(..size * count)?.chunks(size.max(1)))
    };
    Some([table(32, 54)?, table(40, 58)?]).filter(|_| image.starts_with(b"\x7fELF"))
}

/// Whether its tables of contents are inside it. The driver is not told an image's length.
pub fn is_whole(image: &[u8]) -> bool {
    tables(image).is_some()
}

fn section<'a>(image: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let [_, mut headers] = tables(image)?;
    let contents = |header| image.get(number(header, 24, 8)?..)?.get(..number(header, 32, 8)?);
    let names = contents(headers.clone().nth(number(image, 62, 2)?)?)?;
    let name_of = |header| names.get(number(header, 0, 4)?..)?.split(|&byte| byte == 0).next();
    contents(headers.find(|&header| name_of(header) == Some(name.as_bytes()))?)
}

/// How many parameters `kernel` has, if any are listed in a form that this knows.
pub fn parameter_count(image: &[u8], kernel: &str) -> Option<usize> {
    const HAS_BODY: u8 = 4;
    const PARAMETER: [u8; 2] = [0x17, 0x45];
    let (mut records, mut count) = (section(image, &format!(".nv.info.{kernel}"))?, 0);
    while let [format, attribute, low, high, rest @ ..] = records {
        count += usize::from(PARAMETER.contains(attribute));
        let body = if *format == HAS_BODY { u16::from_le_bytes([*low, *high]) } else { 0 };
        records = rest.get(body.into()..)?;
    }
    (count > 0).then_some(count)
}
