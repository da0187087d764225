//! Scripts for the servers of the paper's Table 5. Their clients run in the same VM.

pub const PROGRAMS: &str = "ab memcached memcaslap nginx";

pub const MAKE_PAGE: &str = "mkdir -p www; head -c 10240 corpus >www/page";

pub const START: &str = "
    memcached -u root -t 4 -l 127.0.0.1 >/dev/null 2>&1 &
    listens 11211
    mkdir -p /var/log/nginx /var/lib/nginx
    echo 'user root; worker_processes 2; daemon off; pid /tmp/nginx.pid; events {}
        http { access_log off; server { listen 8080; root /tmp/www; } }' >nginx.conf
    nginx -c /tmp/nginx.conf >/dev/null &
    listens 8080";

/// Nine GETs to each SET is memcaslap's default.
pub fn memcached(requests: u32) -> String {
    format!(
        "timed memcaslap -s 127.0.0.1:11211 -T 1 -c 16 -w 1k -x {requests} >said
        grep -q 'get_misses: 0' said"
    )
}

pub fn fetch_pages(requests: u32) -> String {
    format!(
        "timed ab -q -n {requests} http://127.0.0.1:8080/page >said
        grep -q 'HTML transferred: *{} bytes' said",
        requests * 10240
    )
}
