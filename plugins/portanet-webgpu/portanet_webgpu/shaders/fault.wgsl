// The fault word is a code and a value, of two words each. Only the work-item that sets the code writes the value.
fn report_fault_to_$pointer(code: u32, value: i64) {
    loop {
        let attempt = atomicCompareExchangeWeak(&$buffer[0], 0u, code);
        if attempt.exchanged {
            atomicStore(&$buffer[2], u32(value));
            atomicStore(&$buffer[3], u32(value >> 32u));
        }
        if attempt.exchanged || attempt.old_value != 0u { return; }  // a weak exchange may fail for no reason
    }
}
