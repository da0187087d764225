#!/bin/sh
# Makes a new test chain in the form of AMD's: an RSA-PSS root (ARK) and intermediate (ASK),
# and a P-384 VCEK for each emulated chip. The RSA keys are thrown away.
#
# The chips have no secrets: model/src/secure_processor/chip.rs derives the same keys from the
# same names, and has the same TCB version.
set -eu

out=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

amd=1.3.6.1.4.1.3704.1
subject="/O=Veil emulator (not for production)/CN"

# issue NAME COMMON_NAME SIGNING_OPTIONS...
issue() {
    name=$1
    openssl req -new -key "$name.key" -subj "$subject=$2" -out "$name.csr"
    shift 2
    openssl x509 -req -in "$name.csr" -extfile "$name.ext" -days 36500 -out "$name.pem" "$@" \
        -sha384 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:48 -sigopt rsa_mgf1_md:sha384
    openssl x509 -in "$name.pem" -outform DER -out "$out/$name.der"
}

openssl genrsa -out ark.key 4096
openssl genrsa -out ask.key 4096
printf 'basicConstraints=critical,CA:true\nkeyUsage=critical,keyCertSign,cRLSign\n' >ark.ext
printf 'basicConstraints=critical,CA:true,pathlen:0\nkeyUsage=critical,keyCertSign\n' >ask.ext
issue ark ARK-Emulator -key ark.key
issue ask SEV-Emulator -CA ark.pem -CAkey ark.key
cp ark.pem "$out/"

for chip in a b; do
    scalar=$(printf 'Veil emulator VCEK %s' "$chip" | sha384sum | cut -d' ' -f1)
    id=$(printf 'Veil emulator chip %s' "$chip" | sha512sum | cut -d' ' -f1)
    cat >key.conf <<EOF
asn1=SEQUENCE:key
[key]
version=INTEGER:1
scalar=FORMAT:HEX,OCTETSTRING:$scalar
curve=EXPLICIT:0,OID:secp384r1
EOF
    openssl asn1parse -genconf key.conf -noout -out key.der
    openssl ec -inform DER -in key.der -out "vcek-$chip.key"
    cat >"vcek-$chip.ext" <<EOF
$amd.1=ASN1:INTEGER:0
$amd.2=ASN1:IA5STRING:Milan-B0
$amd.3.1=ASN1:INTEGER:4
$amd.3.2=ASN1:INTEGER:0
$amd.3.4=ASN1:INTEGER:0
$amd.3.5=ASN1:INTEGER:0
$amd.3.6=ASN1:INTEGER:0
$amd.3.7=ASN1:INTEGER:0
$amd.3.3=ASN1:INTEGER:24
$amd.3.8=ASN1:INTEGER:219
$amd.4=DER:$id
EOF
    issue "vcek-$chip" SEV-VCEK -CA ask.pem -CAkey ask.key
done
