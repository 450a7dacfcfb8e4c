//! temp
use ferrogemm::tuning::Case;
fn main() {
    for line in std::io::stdin().lines() {
        let v: Vec<u32> = line.unwrap().split_whitespace().map(|x| x.parse().unwrap()).collect();
        let case = Case::new("h200", [v[0], v[1], v[2]], false).unwrap();
        for c in case.candidates() { println!("{} {} {} {} {}", v[0], v[1], v[2], c, case.estimate(&c)); }
    }
}
